"""The engines' routes beyond completions and chat."""

import anthropic
import openai
import pytest

from harness.waiting import until
from support.api_server import chat_of
from support.rig import MODEL
from support.router import Router
from support.serving import tokenize
from support.vllm import batch, stored

TEXT = "a turn that is long enough to fill several blocks of sixteen"


def ask_messages(router, turns, stream):
    client = anthropic.Anthropic(base_url=router.url, api_key="key", max_retries=0)
    raw = client.messages.with_raw_response.create(
        model=MODEL, max_tokens=1, system="Be brief.", messages=turns, stream=stream
    )
    usage = next(iter(list(raw.parse()))).message.usage if stream else raw.parse().usage
    return raw.headers, usage.cache_read_input_tokens


def ask_responses(router, turns, stream):
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0)
    raw = client.responses.with_raw_response.create(
        model=MODEL, instructions="Be brief.", input=turns, stream=stream
    )
    usage = (list(raw.parse())[-1].response if stream else raw.parse()).usage
    return raw.headers, usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize("renders", [False, True], ids=["tokenize", "render"])
def test_each_turn_of_messages_and_responses_goes_where_its_cache_is(front, api_server, renders):
    engines = [api_server(), api_server()]
    for engine in engines if renders else ():
        engine.render = lambda chat: {"token_ids": tokenize(chat)}
    router = front(engines)
    for ask in (ask_messages, ask_responses):
        turns, workers = [], set()
        for turn in range(4):
            turns.append({"role": "user", "content": f"{ask.__name__} {turn}: {TEXT}"})
            headers, cached = ask(router, turns, stream=bool(turn % 2))
            assert (int(headers["X-Kvbus-Predicted-Tokens"]), cached > 32) == (cached, turn > 0)
            workers.add(headers["X-Kvbus-Worker"])
            router.wait_until_cached(chat_of("/v1/messages", {"system": "Be brief.", "messages": turns}))
            turns.append({"role": "assistant", "content": "Yes."})
        assert len(workers) == 1
    until(lambda: router.metric("comparisons_total", verdict="agrees") == 8)
    assert sum(len(engine.tokenized) for engine in engines) == (0 if renders else 8)
    # An engine that has the route off is asked once for each API, and not with each request.
    asked = sum(path.endswith("/render") for engine in engines for path in engine.paths())
    assert asked >= 8 if renders else asked <= 4


def test_a_chat_with_an_image_matches_by_the_hash_that_render_gives(front, api_server):
    engines, tokens = [api_server(), api_server()], [7] * 49

    def render(chat):
        name = chat["messages"][0]["content"][0]["image_url"]["url"]
        features = {
            "mm_hashes": {"image": [name]},
            "mm_placeholders": {"image": [{"offset": 20, "length": 8}]},
        }
        return {"token_ids": tokens, "features": features}

    def ask(image):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}}]}]
        headers = router.post("/v1/chat/completions", model=MODEL, messages=messages).headers
        return headers["X-Kvbus-Worker"], headers["X-Kvbus-Predicted-Tokens"]

    for engine in engines:
        engine.render, engine.fault = render, 400
    router = front(engines)
    for engine, image in zip(engines, ("map", "chart"), strict=True):
        event = stored([1, 2, 3], tokens[:48]) | {"extra_keys": [None, [[image, 4]], None]}
        engine.ranks[0].publish(batch(event))
        router.wait_until_cached({"prompt": tokens}, media=[{"id": image, "offset": 20}])
    assert [ask("map"), ask("chart")] == [(engine.name, "48") for engine in engines]
    assert ask("photo")[1] == "16"


def test_a_stored_responses_follow_ups_reach_its_worker_from_any_router(front, api_server, processes):
    engines = [api_server(), api_server(), api_server()]
    router = front(engines, "--policy", "round_robin")
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0)
    whole = client.responses.create(model=MODEL, input="hi").id
    *_, completed = client.responses.create(model=MODEL, input="hi", stream=True)
    other_router = Router(processes, bus=router.bus).wait_for(3)
    for each in (router, other_router):
        for name in (whole, completed.response.id):
            (holder,) = (engine.name for engine in engines if name in engine.stored)
            replies = [
                each.post("/v1/responses", model=MODEL, input="and?", previous_response_id=name),
                each.get(f"/v1/responses/{name}"),
                each.post(f"/v1/responses/{name}/cancel"),
            ]
            assert {(reply.status, reply.headers["X-Kvbus-Worker"]) for reply in replies} == {(200, holder)}
    assert router.get("/v1/responses/resp_unknown").status == 404

    # Neither a drain nor a refusal moves a follow-up.
    (holder,) = (engine for engine in engines if whole in engine.stored)
    router.post("/drain", worker=holder.name)
    holder.fault = 429
    for engine in engines:
        engine.calls.clear()
    assert router.post("/v1/responses", model=MODEL, input="and?", previous_response_id=whole).status == 429
    assert [engine for engine in engines if engine.calls] == [holder]


def test_other_routes_go_by_model_and_administrative_ones_only_if_listed(front, api_server, server):
    engine, other = api_server(), server(model="other")
    router = front([engine, other], "--admin-route", "/reset_prefix_cache")
    for path in ("/v1/embeddings", "/v1/rerank", "/v1/score", "/pooling", "/v1/messages/count_tokens"):
        assert router.post(f"{path}?x=1", model=MODEL, input="hi").json == {"served": f"{path}?x=1"}
    assert router.post("/tokenize", model="other", prompt="hi").headers["X-Kvbus-Worker"] == other.name
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0)
    client.audio.transcriptions.create(model=MODEL, file=("a.wav", sound := bytes(range(256)) * 5000))
    assert sound in engine.calls[-1][2].raw

    engine.calls.clear()
    for path in (
        "/sleep",
        "/v1/load_lora_adapter",
        "/v1/responses/../../sleep",
        "/v1/responses/%2E%2E/cancel",
    ):
        assert router.post(path, model=MODEL).status == 404
    assert (
        "name one in the header X-Kvbus-Worker"
        in router.post("/reset_prefix_cache", model=MODEL).raw.decode()
    )
    named = router.call("POST", "/reset_prefix_cache", **{"X-Kvbus-Worker": engine.name})
    assert (named.status, engine.paths()) == (200, ["/reset_prefix_cache"])
    unnamed = router.post("/v1/completions", prompt="hi")
    assert (unnamed.status, "there are several" in unnamed.json["error"]["message"]) == (422, True)
    assert router.post("/v1/messages", model="none").json["error"]["type"] == "not_found_error"


def test_one_model_may_be_left_out_and_its_card_is_the_engines(front, api_server):
    engines = [api_server(card={"root": "/weights", "max_model_len": length}) for length in (4096, 2048)]
    router = front(engines)
    assert router.post("/v1/completions", prompt="hi").json["model"] == MODEL
    (card,) = router.get("/v1/models").json["data"]
    assert (card["id"], card["root"], card["max_model_len"]) == (MODEL, "/weights", 2048)


def test_it_learns_from_a_response_that_the_engine_leaves_tools_out(front, server):
    """The stand-in's chat is given no tools here, as with --exclude-tools-when-tool-choice-none."""
    engine = server()
    engine.tokenize = lambda body: [9] * 40 * ("tools" in body) + tokenize(body | {"tools": tools})
    router, tools = front([engine]), [{"type": "function", "function": {"name": "look_up"}}]
    chat = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}], "tools": tools}
    predicted = []
    for _ in range(2):
        reply = router.post("/v1/chat/completions", **chat, tool_choice="none")
        predicted.append(int(reply.headers["X-Kvbus-Predicted-Tokens"]))
        router.wait_until_cached(chat)
    assert predicted == [0, reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]] != [0, 0]
