"""The router's imitation of each request that agents send, against the tokens of vLLM's own render routes."""

import os
from urllib.error import HTTPError

import pytest

from harness import BUILD
from harness.client import fetch
from harness.engines.server import MODELS, http_port
from harness.engines.vllm import CPU_VARIABLES, ENVIRONMENT
from harness.live.agent_shapes import SHAPES, imitations, write_template
from harness.traffic import MODEL

# More can be given, once `make build/vllm-RELEASE/vllm` has fetched them.
RELEASES = os.environ.get("VLLM_RELEASES", "0.30 0.36").split()
URL = f"http://127.0.0.1:{http_port(0)}"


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
