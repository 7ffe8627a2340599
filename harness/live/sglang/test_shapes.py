"""The router's imitation of each request that agents send, against what SGLang caches for that request."""

from urllib.error import HTTPError

import pytest

from harness.client import complete, fetch
from harness.engines.sglang import Sglang
from harness.live.agent_shapes import SHAPES, imitations, write_template
from harness.traffic import MODEL
from kvbus.upstream.apis import APIS

FLAGS = "--page-size 1 --max-total-tokens 32768 --tool-call-parser hermes --reasoning-parser qwen3"


def is_cached_whole(url, tokens, salt):
    """SGLang has no render route. With pages of one token, a longer prompt hits all of one that it starts with."""
    reply = complete(url, {"model": MODEL, "prompt": [*tokens, 0], "max_tokens": 1, "cache_salt": salt})
    return reply.cached_tokens >= len(tokens)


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
            if len(tokens) == length and is_cached_whole(url, tokens, name):
                learned |= {name: rewrites} if rewrites else {}
                break
            print(name, rewrites, length, len(tokens), fetch(f"{url}/detokenize", {"tokens": tokens}).json)
        else:
            wrong.append(name)
    print(f"\n{len(SHAPES) - len(refused)} shapes; the engine refuses {refused}; with rewrites: {learned}")
    assert not wrong
    assert len(refused) < len(SHAPES) / 3
