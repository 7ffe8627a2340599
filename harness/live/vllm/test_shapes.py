"""The tokens of each request that agents send: the router's imitation of them, and the tap's rendering."""

import base64
import json
import os
import shutil
from urllib.error import HTTPError

import pytest

from harness import BUILD
from harness.client import fetch
from harness.engines.server import MODELS, http_port
from harness.engines.vllm import BLOCK_SIZE, CPU_VARIABLES, ENVIRONMENT
from harness.engines.vllm_with_tap import TappedVllm
from harness.live import rendering
from harness.live.agent_shapes import SHAPES, imitations, write_template
from harness.traffic import MODEL

# More can be given, once `make build/vllm-RELEASE/vllm` has fetched them.
RELEASES = os.environ.get("VLLM_RELEASES", "0.30 0.36").split()
URL = f"http://127.0.0.1:{http_port(0)}"
NO_RENDER_FLAG = {"VLLM_SERVER_DEV_MODE": "0"}  # from 0.35, that mode turns vLLM's own render routes on
IMAGE_TEMPLATE = """\
{% for message in messages %}[{{ message.role }}]{% for part in message.content %}
{{ boi_token if part.type == "image" else part.text }}{% endfor %}{% endfor %}[assistant]"""


@pytest.mark.parametrize("template", ["lenient", "strict"])
@pytest.mark.parametrize("release", RELEASES)
def test_the_imitation_has_the_rendered_tokens(processes, release, template):
    flags = f"--served-model-name {MODEL} --port {http_port(0)} --enable-auto-tool-choice --tool-call-parser hermes"
    if release >= "0.35" and template == "lenient":
        flags += ' --reasoning-effort-map {"minimal":"none"}'
    module, source = "vllm.entrypoints.cli.main", ""
    if release != "0.30":
        module = "harness.engines.vllm_no_model"
        source = f"{BUILD}/vllm-{release}:{BUILD}/vllm-no-model:{BUILD.parent}"
    server = processes.launch(
        "engine",
        *(ENVIRONMENT / "bin/python", "-m", module, "launch", "render", MODELS / "smol"),
        *(
            "--chat-template",
            write_template(processes.folder, is_strict=template == "strict"),
            *flags.split(),
        ),
        env={**CPU_VARIABLES, "PYTHONPATH": source, "VLLM_TARGET_DEVICE": "cpu"},
    )
    server.wait_until(lambda: fetch(f"{URL}/v1/models"), 900)
    wrong, refused, learned = [], [], {}
    for name, (path, body) in SHAPES.items():
        try:
            rendered = fetch(f"{URL}{path}/render", body).json["token_ids"]
        except HTTPError as error:
            assert error.code != 404
            refused.append(name)
            continue
        imitated = dict(imitations("vllm", release, URL, path, body))
        if (rewrites := next((each for each in imitated if imitated[each] == rendered), None)) is None:
            wrong.append(name)
            for tokens in (rendered, *imitated.values()):
                print(name, fetch(f"{URL}/detokenize", {"tokens": tokens}).json)
        elif rewrites:
            learned[name] = rewrites
    print(f"\n{len(SHAPES) - len(refused)} shapes; the engine refuses {refused}; with rewrites: {learned}")
    assert not wrong
    assert len(refused) < len(SHAPES) / 3


@pytest.mark.parametrize(("release", "template"), [("0.30", "lenient"), ("0.36", "strict")])
def test_the_tap_renders_what_the_engine_serves(processes, release, template):
    flags = "--max-model-len 16384 --enable-auto-tool-choice --tool-call-parser hermes --chat-template"
    server = TappedVllm(
        processes,
        "agent",
        blocks=2048,
        no_model=release != "0.30",
        flags=[*flags.split(), write_template(processes.folder, is_strict=template == "strict")],
        variables=NO_RENDER_FLAG,
    ).wait()
    served = rendering.check_shapes(server, BLOCK_SIZE)
    rendering.check_rendering_has_no_effect(server)
    for path in ("/inference/v1/generate", "/v1/chat/completions/derender", "/v1/completions/render"):
        with pytest.raises(HTTPError, match=r"40[34]"):
            fetch(server.url + path, {"model": MODEL})
    rendering.check_router(processes, server, "vllm", served, long_turns=True)


def test_the_tap_renders_images_as_hashes(processes):
    model = write_model_for_images(processes.folder / "model")
    server = TappedVllm(
        processes,
        model,
        blocks=256,
        flags=["--chat-template", f"{model}/chat_template.jinja"],
        variables={**NO_RENDER_FLAG, "PYTHONPATH": f"{BUILD}/vllm-tap:{BUILD}/torchvision"},
    ).wait()
    requests = [request for shade in (0, 200) for request in requests_with_an_image(shade)]
    hashes = set()
    for path, body in requests:
        features = fetch(f"{server.url}{path}/render", body).json["features"]
        assert set(features) == {"mm_hashes", "mm_placeholders"}
        hashes.update(features["mm_hashes"]["image"])
    assert len(hashes) == 2
    rendering.check_router(processes, server, "vllm", requests, long_turns=False)


def write_model_for_images(folder):
    """The tiny multimodal model, with what vLLM needs of it to take an image."""
    shutil.copytree(MODELS / "gemma3-vision", folder)
    (folder / "chat_template.jinja").write_text(IMAGE_TEMPLATE)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    images = folder / "preprocessor_config.json"
    images.write_text(json.dumps(json.loads(images.read_text()) | {"size": {"height": 28, "width": 28}}))
    # vLLM looks up Gemma's tokens for runs of newlines, so four spare tokens become those.
    spare = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][6:10]
    for file in folder.glob("*token*.json"):
        text = file.read_text()
        for count, token in enumerate(spare, 1):
            text = text.replace(json.dumps(token["content"]), json.dumps("\n" * count))
        file.write_text(text)
    return str(folder)


def requests_with_an_image(shade):
    data = base64.b64encode(b"P6 28 28 255 " + bytes([shade]) * 28 * 28 * 3).decode()
    url = f"data:image/png;base64,{data}"  # the engine tells the format from the bytes
    images = {
        "/v1/chat/completions": {"type": "image_url", "image_url": {"url": url}},
        "/v1/responses": {"type": "input_image", "image_url": url, "detail": "auto"},
        "/v1/messages": {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        },
    }
    for path, image in images.items():
        text = {"type": "input_text" if "responses" in path else "text", "text": "What is this? " * 30}
        yield path, rendering.request_to(path, [{"role": "user", "content": [image, text]}])
