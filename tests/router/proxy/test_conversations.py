"""A conversation stays on its worker where the index cannot show its prefix."""

from itertools import count

from harness.ports import free_endpoint
from harness.waiting import until
from support.rig import MODEL
from support.router import Router
from support.serving import tokenize
from support.vllm import CLEARED, batch


def test_chats_stay_under_a_system_prompt_that_the_bridge_never_saw(processes, server, tmp_path):
    engines, bus = [server() for _ in range(3)], free_endpoint()
    system = [{"role": "system", "content": "Be brief. " * 200}]
    for engine in engines:
        engine.ranks[0].replay = None  # so the bridge cannot ask for what it missed
        engine.cache(tokenize({"messages": system}), {"model": MODEL}, 0)

    def start_bridge():
        tables = ({"engine": "vllm", "url": engine.url} for engine in engines)
        bridge = processes.bridge(bus, *tables, heartbeat=0.05, checkpoint=str(tmp_path / "state"))
        for engine in engines:
            engine.ranks[0].wait_for_subscriber()
        return bridge

    def send(topic, turns):
        messages = system + [{"role": "user", "content": f"{topic} {n} " * 80} for n in range(turns)]
        reply = router.post("/v1/chat/completions", model=MODEL, messages=messages)
        assert reply.headers["X-Kvbus-Predicted-Tokens"] == "0"
        return reply.headers["X-Kvbus-Worker"]

    def batches():
        return sum(each["counters"].get("batches", 0) for each in router.workers().values())

    bridge = start_bridge()
    # With no guesses, each turn is routed as if it came long after the last.
    router = Router(processes, "--set", "guess_seconds=0", bus=bus).wait_for(3)
    homes = {topic: send(topic, 1) for topic in "abcde"}
    assert len(set(homes.values())) == 3
    assert {topic: send(topic, 2) for topic in "ecadb"} == homes

    until(lambda: batches() == 10)
    bridge.terminate()
    bridge.wait()
    start_bridge().wait_for_log("resuming from")
    until(lambda: batches() == 0)
    router.wait_for(3)
    assert {topic: send(topic, 3) for topic in "bdace"} == homes


def chat(router, topic, turns, **headers):
    messages = [{"role": "user", "content": f"{topic} {turn} " * 60} for turn in range(turns)]
    reply = router.call("POST", "/v1/chat/completions", {"model": MODEL, "messages": messages}, **headers)
    assert "X-Kvbus-Predicted-Tokens" not in reply.headers
    return reply.headers["X-Kvbus-Worker"]


def test_chats_that_cannot_be_tokenized_stay_until_the_cache_is_cleared(server, front):
    engines = [server() for _ in range(3)]
    for engine in engines:
        engine.tokenize = None
    router = front(engines, "--session-header", "X-Session")
    homes = {topic: chat(router, topic, 1) for topic in "abcd"}
    assert len(set(homes.values())) == 3
    for turns in (2, 3):
        assert {topic: chat(router, topic, turns) for topic in "dbac"} == homes
    assert len({chat(router, f"reworded {n}", 1, **{"x-session": "s"}) for n in range(2)}) == 1

    home = next(engine for engine in engines if engine.name == homes["a"])
    until(lambda: router.workers()[home.name]["counters"].get("batches") == home.ranks[0].sequence)
    clears = router.workers()[home.name]["counters"]["clears"]
    home.ranks[0].publish(batch(CLEARED))
    until(lambda: router.workers()[home.name]["counters"]["clears"] > clears)
    # One request there outweighs a chat that is forgotten, and would not outweigh one that is remembered.
    router.post("/reservations", id="r", model=MODEL, token_ids=[1] * 100, worker=home.name)
    assert chat(router, "a", 4) != home.name


def test_agents_sessions_and_untokenized_turns_are_known_to_every_router_with_no_setup(
    server, front, processes
):
    engines = [server() for _ in range(3)]
    first = front(engines)
    second = Router(processes, bus=first.bus).wait_for(3)

    def worker_for(router, text, turns=1, headers=None, **fields):
        messages = [{"role": "user", "content": f"{text} {turn} " * 60} for turn in range(turns)]
        body = {"model": MODEL, "messages": messages} | fields
        return router.call("POST", "/v1/chat/completions", body, **headers or {}).headers["X-Kvbus-Worker"]

    def sessions(router, name, text):
        return [
            worker_for(router, f"{text} a", headers={"x-claude-code-session-id": name}),
            worker_for(
                router, f"{text} b", headers={"x-claude-code-session-id": name, "x-claude-code-agent-id": "1"}
            ),
            worker_for(router, f"{text} c", headers={"session-id": name, "thread-id": f"{name} t"}),
            worker_for(router, f"{text} d", prompt_cache_key=f"{name} k"),
        ]

    def is_shared(attempt):
        name = (
            f"session {attempt}"  # a new one, as two sessions may land on one worker by chance and stay there
        )
        for engine in engines:
            engine.tokenize = tokenize
        homes = [worker_for(first, f"{attempt} e"), *sessions(first, name, attempt)]
        for engine in engines:
            engine.tokenize = None
        later = [worker_for(second, f"{attempt} e", turns=2), *sessions(second, name, f"{attempt} reworded")]
        return homes[1] != homes[2] and later == homes

    attempts = count()  # the routers hear of each other within a second
    until(lambda: is_shared(next(attempts)))


def test_a_conversation_stays_once_responses_show_that_its_tokens_are_wrong(server, front):
    engines = [server() for _ in range(3)]
    for engine in engines:
        engine.tokenize = lambda body: [7, *tokenize(body)]
    router = front(engines, "--set", "guess_seconds=0")

    def worker_for(topic, turns):
        messages = [{"role": "user", "content": f"{topic} {turn} " * 60} for turn in range(turns)]
        return router.post("/v1/chat/completions", model=MODEL, messages=messages).headers["X-Kvbus-Worker"]

    homes = {topic: worker_for(topic, 1) for topic in "abcd"}
    assert {topic: worker_for(topic, 2) for topic in "dbac"} == homes


def test_an_engine_that_does_not_give_tokens_is_passed_over(server, front):
    quick, stuck = server(), server()
    stuck.tokenize = "hold"
    router = front([quick, stuck], "--tokenize-timeout", 1)
    replies = [router.complete(f"prompt {number} of several") for number in range(10)]
    assert sum("X-Kvbus-Predicted-Tokens" not in reply.headers for reply in replies) == 1


def test_kept_tokens_that_a_hit_shows_to_be_wrong_are_replaced(server, front):
    engine = server()
    router = front([engine])

    def is_predicted(turns):
        messages = [{"role": "user", "content": "A long file. " * 900}]
        messages += [
            {"role": role, "content": f"Step {n}."} for n in range(turns) for role in ("assistant", "user")
        ]
        reply = router.post("/v1/chat/completions", model=MODEL, messages=messages)
        router.wait_until_cached({"messages": messages})
        hit = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
        return int(reply.headers["X-Kvbus-Predicted-Tokens"]) == hit

    engine.tokenize = lambda body: [7, *tokenize(body)[1:]]  # as with yesterday's date
    is_predicted(0)
    engine.tokenize = tokenize
    assert [is_predicted(turns) for turns in (1, 2, 3)] == [False, True, True]
