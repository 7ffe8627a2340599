"""The router, the bridge and the doctor read a request and reach an engine in the same way."""

import asyncio
import json
from base64 import b64encode

import pytest

from kvbus.bridge.events.profile import Profile
from kvbus.bridge.late_start.hot_prompts import HotPrompts
from kvbus.bridge.late_start.prompt_file import HotPrompt
from kvbus.plugin.registry import installed
from kvbus.upstream.client import EngineClient
from kvbus.upstream.engine_http import EngineHttp, open_http_client
from kvbus.upstream.tokenizer.saved_requests import possible_prompts
from kvbus.upstream.worker import EngineWorker
from support.api_server import ApiServer
from support.doctoring import doctor
from support.rig import MODEL
from support.router import Router
from support.serving import Server, tokenize

CHAT = {"messages": [{"role": "user", "content": "A question that is long enough to fill some blocks"}]}


def with_http(url, use):
    async def run():
        with open_http_client() as http:
            return await use(EngineHttp(EngineClient(http), url))

    return asyncio.run(run())


@pytest.mark.parametrize("name", [f"{MODEL}:sql:v2", "sql:v2"])
def test_all_three_find_an_adapter_with_a_colon_in_its_name(processes, tmp_path, name):
    request = CHAT | {"model": name, "cache_salt": "s"}
    (path := tmp_path / "request.json").write_text(json.dumps(request))
    with Server(adapters=["sql:v2"]) as engine:
        router = Router(processes, f"vllm={engine.url}").wait_for(1)
        router.post("/v1/chat/completions", **request)
        assert engine.seen[0].body["model"] == "sql:v2"
        hit = engine.cache(tokenize(CHAT), engine.seen[0].body, 0)

        report = doctor(f"vllm={engine.url}", "--request", path)
        assert hit and f"matches {hit} of" in report["explain"]["text"]

        plugin = installed().engine("vllm")
        profile = Profile("w", plugin, plugin.options(), MODEL, adapters=("sql:v2",))
        hot = HotPrompts([HotPrompt("a line", request)])
        (known,) = with_http(engine.url, lambda http: hot.for_engine(profile, http))
    assert (list(known.prompt.tokens), known.prompt.adapter) == (tokenize(CHAT), "sql:v2")


def test_the_doctor_checks_the_tokens_of_the_render_route_as_the_router_does(tmp_path):
    (path := tmp_path / "request.json").write_text(json.dumps(CHAT))
    rendered = [7, *tokenize(CHAT)]
    with ApiServer() as engine:
        engine.render = lambda chat: {"token_ids": rendered}
        engine.cache(rendered, {}, 0)
        right = doctor(f"vllm={engine.url}", "--request", path, "--tokens", rendered)
        wrong = doctor(f"vllm={engine.url}", "--request", path, "--tokens", tokenize(CHAT))
    assert (right.faults, wrong.faults) == (set(), {"prompt_differs"})


def test_a_saved_request_is_also_given_with_the_start_tokens_that_the_engine_may_add():
    with Server() as engine:
        engine.tokenize = lambda body: tokenize(body) if "messages" in body else [7]
        worker = EngineWorker(name="w", url=engine.url, engine="sglang", model=MODEL)
        prompts = with_http(engine.url, lambda http: possible_prompts(CHAT, worker, http))
    assert [prompt.tokens for prompt in prompts] == [tokenize(CHAT), [7, *tokenize(CHAT)]]


def test_a_login_in_an_engines_url_is_sent_to_it():
    with Server() as engine:
        url = engine.url.replace("//", "//user:p%40ss@")
        with_http(url, lambda http: http.post_json("/tokenize", [b'{"prompt": "x"}'], {}, timeout=None))
    assert engine.tokenized[0].headers["Authorization"] == "Basic " + b64encode(b"user:p@ss").decode()


@pytest.mark.parametrize("name", ["sql:v3", f"{MODEL}:sql:v3"])
def test_the_doctor_does_not_take_an_unknown_name_for_the_base_model(tmp_path, name):
    (path := tmp_path / "request.json").write_text(json.dumps(CHAT | {"model": name}))
    with Server(adapters=["sql:v2"]) as engine:
        engine.cache(tokenize(CHAT), {}, 0)  # or the doctor would wait for a first event
        assert doctor(f"vllm={engine.url}", "--request", path).faults == {"wrong_model"}
