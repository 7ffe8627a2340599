"""Clients' keys and the engines' own."""

import codecs
import re

import anthropic
import openai
import pytest

from harness.ports import free_endpoint
from harness.processes import toml
from harness.waiting import until
from support.rig import MODEL
from support.router import Router

TEXT = "a private prompt that is long enough to fill some blocks"


@pytest.mark.parametrize("own_bridge", [True, False])
def test_an_engine_is_sent_its_rotated_key_and_no_request_fails(processes, server, tmp_path, own_bridge):
    engine, key_file, keys = server(), tmp_path / "engine-key", tmp_path / "keys"
    key_file.write_text("old-key")
    keys.write_text("client-key")
    table = {"engine": "vllm", "url": engine.url, "api_key_file": str(key_file)}
    if own_bridge:
        (config := tmp_path / "c.toml").write_text(toml({}, [table]))
        router = Router(processes, "--config", config, "--api-keys", keys)
    else:
        processes.bridge(bus := free_endpoint(), table)
        router = Router(processes, "--api-keys", keys, bus=bus, env={"KVBUS_API_KEY_FILE": str(key_file)})
    router.wait_for(1).headers = {"Authorization": "Bearer client-key"}

    # Text meets the new key at the engine's tokenize route, and token ids meet it in the request itself.
    for key, prompt in (("old-key", TEXT), ("second-key", TEXT), ("third-key", [1, 2])):
        key_file.write_text(f"{key}\r\n")
        engine.api_key = key
        reply = router.complete(prompt)
        assert (reply.status, "X-Kvbus-Predicted-Tokens" in reply.headers) == (200, True)
        assert engine.seen[-1].headers["Authorization"] == f"Bearer {key}"

    engine.api_key = "unknown-key"
    assert router.complete([1, 2]).status == 401
    router.process.wait_for_log(f"{engine.url} refuses the router's API key")
    assert not re.search("(old|second|third|client)-key", router.process.log)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_both_sdks_send_a_key_that_the_engine_never_sees(processes, api_server, tmp_path):
    engine, keys = api_server(), tmp_path / "keys"
    keys.write_bytes(codecs.BOM_UTF8 + b"# the search team\r\nfirst-key\r\n\r\nsecond-key\r\n")
    env = {"KVBUS_API_KEY": "engine-key", "KVBUS_ROUTER_TOKEN": "sesame"}
    router = Router(processes, f"vllm={engine.url}", "--api-keys", keys, env=env)
    router.headers = {"X-Kvbus-Token": "sesame"}
    router.wait_for(1)

    def complete(key):
        client = openai.OpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0)
        return client.completions.create(model=MODEL, prompt="hi")

    def message(key):
        client = anthropic.Anthropic(base_url=router.url, api_key=key, max_retries=0)
        return client.messages.create(model=MODEL, max_tokens=1, messages=[{"role": "user", "content": "hi"}])

    assert complete("first-key") and message("second-key")
    for sdk, ask in ((openai, complete), (anthropic, message)):
        with pytest.raises(sdk.AuthenticationError):
            ask("engine-key")
    for seen in (*engine.seen, *engine.tokenized, *(seen for _, _, seen in engine.calls)):
        assert (seen.headers["Authorization"], "X-Api-Key" in seen.headers) == ("Bearer engine-key", False)

    router.headers = {"Authorization": "Bearer first-key"}
    assert [router.post("/drain", worker=engine.name).status, router.get("/v1/models").status] == [401, 200]
    keys.write_text("second-key")
    until(lambda: router.get("/v1/models").status == 401)
