"""What a coding agent needs in order to work through the router with its own defaults."""

import pytest
from aiohttp import web

from kvbus import KvbusError
from kvbus.router.aliases import Aliases
from support.api_server import ApiServer
from support.rig import MODEL
from support.router import Router

ALIASES = ("claude-*", "gpt-5", f"sonnet={MODEL}", f"tuned={MODEL}:sql", "lost=no/such-model")
SHORT = 200  # tokens, and the stand-in has one for each byte


@pytest.fixture(scope="module")
def fleet(shared_processes):
    short = ApiServer(card={"max_model_len": SHORT}, adapters=["sql"])
    long = ApiServer(card={"max_model_len": 5 * SHORT}, adapters=["sql"])
    flags = [f"--alias={each}" for each in ALIASES]
    router = Router(shared_processes, f"vllm={short.url}", f"vllm={long.url}", "--policy=round_robin", *flags)
    yield router.wait_for(2), short, long
    short.stop()
    long.stop()


def workers_for(router, prompt, **fields):
    return {router.complete(prompt, **fields).headers["X-Kvbus-Worker"] for _ in range(4)}


@pytest.mark.parametrize(
    ("asked", "sent"), [("claude-haiku-4-5", MODEL), ("gpt-5", MODEL), ("sonnet", MODEL), ("tuned", "sql")]
)
def test_an_alias_reaches_its_model_and_its_cache(fleet, asked, sent):
    router, *engines = fleet
    prompt = f"{sent} has cached this prompt under its own name"
    workers_for(router, prompt, model=sent)
    router.wait_until_cached({"prompt": prompt}, lora_name=None if sent == MODEL else sent)
    replies = [router.complete(prompt, model=asked) for _ in engines]
    assert [engine.seen[-1].body["model"] for engine in engines] == [sent, sent]
    assert any(int(reply.headers["X-Kvbus-Predicted-Tokens"]) for reply in replies)


def test_aliases_are_listed_and_stand_for_nothing_else(fleet):
    router = fleet[0]
    assert [card["id"] for card in router.get("/v1/models").json["data"]] == [
        MODEL,
        "sql",
        "gpt-5",
        "sonnet",
        "tuned",
    ]
    for model in ("gpt-4", "lost", "claude-haiku-4-5:sql"):
        assert router.complete(model=model).status == 404


@pytest.mark.parametrize("given", [[""], ["=model"], ["name="], ["name=one", "name=another"]])
def test_a_bad_alias_is_refused(given):
    with pytest.raises(KvbusError, match="the alias"):
        Aliases(given)


def test_a_request_goes_only_where_its_prompt_and_output_fit(fleet):
    router, short, long = fleet
    assert workers_for(router, [7] * (SHORT - 2), max_tokens=2) == {short.name, long.name}
    assert workers_for(router, [7] * (SHORT - 2), max_tokens=3) == {long.name}
    assert workers_for(router, [7] * SHORT) == {long.name}
    assert workers_for(router, [7] * 6 * SHORT) == {long.name}  # it is the one to refuse
    assert workers_for(router, "a" * SHORT, prompt_logprobs=1) == {long.name}  # this one is not tokenized
    asked = {"model": MODEL, "token_ids": [7] * SHORT}
    assert {router.post("/select", **asked).json["worker"] for _ in range(4)} == {long.name}


def test_while_the_long_worker_is_away_only_a_prompt_that_may_fit_goes_to_the_short_one(fleet):
    router, short, long = fleet
    router.post("/drain", worker=long.name)
    try:
        assert router.complete([7] * SHORT).status == 503
        assert workers_for(router, "a" * SHORT, prompt_logprobs=1) == {short.name}
    finally:
        router.post("/drain", worker=long.name, drained=False)


@pytest.mark.parametrize("path", ["/v1/responses/compact", "/v1/responses/input_tokens"])
def test_a_route_about_responses_follows_a_stored_one(fleet, path):
    router, *engines = fleet
    first = router.post("/v1/responses", model=MODEL, input="hi")
    (holder,) = (engine for engine in engines if engine.name == first.headers["X-Kvbus-Worker"])
    for _ in engines:
        reply = router.post(path, model="gpt-5", previous_response_id=first.json["id"])
        assert reply.headers["X-Kvbus-Worker"] == holder.name
        assert (holder.paths()[-1], holder.calls[-1][2].body["model"]) == (path, MODEL)


def test_a_websocket_is_declined_so_that_the_client_turns_to_http(fleet):
    handshake = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "a3ZidXM="}
    for path in ("/v1/responses", "/v1/realtime"):
        assert fleet[0].call("GET", path, **handshake).status == 426


def test_a_template_that_refuses_a_late_system_turn_teaches_that_rewrite_alone(front, api_server):
    def strictly(body):
        if any(turn["role"] == "system" for turn in body["messages"][1:]):
            raise web.HTTPBadRequest
        return [1]

    engine = api_server()
    engine.tokenize = strictly
    use = {"type": "tool_use", "id": "toolu_0123456789", "name": "read"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "system", "content": "9 left."}]
    front([engine]).post("/v1/messages", model=MODEL, max_tokens=1, messages=turns)
    system, answer = engine.tokenized[-1].body["messages"]
    assert (system["content"], answer["tool_calls"][0]["id"]) == ("9 left.", use["id"])
