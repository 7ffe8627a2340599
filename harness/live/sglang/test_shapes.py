"""The router's imitation and the tap's rendering of each request that agents send, against what SGLang caches."""

from urllib.error import HTTPError

import pytest

from harness.client import fetch
from harness.engines.sglang import Sglang
from harness.live import rendering
from harness.live.agent_shapes import SHAPES, imitations, write_template
from kvbus.upstream.apis import APIS

FLAGS = "--page-size 1 --max-total-tokens 32768 --tool-call-parser hermes --reasoning-parser qwen3"


@pytest.mark.parametrize("template", ["lenient", "strict"])
def test_the_imitation_has_the_cached_tokens(processes, template):
    path = write_template(processes.folder, is_strict=template == "strict")
    url = Sglang(processes, "scripted", flags=[*FLAGS.split(), "--chat-template", str(path)]).wait().url
    release = fetch(f"{url}/server_info").json["version"]
    wrong, refused, learned = [], [], {}
    for name, (route, body) in SHAPES.items():
        try:
            answer = fetch(url + route, {**body, "cache_salt": name}).raw.encode()
        except HTTPError as error:
            assert error.code != 404
            refused.append(name)
            continue
        length = APIS[route].usage(answer, answer)["prompt_tokens"]
        for rewrites, tokens in imitations("sglang", release, url, route, body):
            if len(tokens) == length and rendering.is_cached_whole(url, tokens, name):
                learned |= {name: rewrites} if rewrites else {}
                break
            print(name, rewrites, length, len(tokens), fetch(f"{url}/detokenize", {"tokens": tokens}).json)
        else:
            wrong.append(name)
    print(f"\n{len(SHAPES) - len(refused)} shapes; the engine refuses {refused}; with rewrites: {learned}")
    assert not wrong
    assert len(refused) < len(SHAPES) / 3


@pytest.mark.parametrize(("model", "template"), [("agent", "strict"), ("gemma3-vision", "lenient")])
def test_the_tap_renders_what_the_engine_serves(processes, model, template):
    """The multimodal model's prompts pass through text, and gain a start token. Its context is short."""
    path = write_template(processes.folder, is_strict=template == "strict")
    flags = [*FLAGS.split(), "--chat-template", str(path)]
    if model == "gemma3-vision":
        flags.append("--enable-multimodal")
    server = Sglang(processes, model, flags=flags, tap=True).wait()
    served = rendering.check_shapes(server, block_size=1)
    rendering.check_rendering_has_no_effect(server)
    rendering.check_router(processes, server, "sglang", served, long_turns=model == "agent")
