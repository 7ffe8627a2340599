"""Which refusals go to another worker, and what they say about the first."""

import json
from contextlib import closing

from aiohttp import web

from harness.waiting import until
from support.rig import MODEL
from support.router import finish

TEXT = "a prompt that is long enough to fill several blocks of sixteen"


def test_what_the_holder_refuses_is_served_by_an_idle_worker(front, server):
    engines = [server(), server(), server(), server()]
    router = front(engines)
    for holder, status in zip(engines, (429, 502, 503), strict=False):
        prompt = f"{status}: {TEXT}"
        holder.cache(list(prompt.encode()), {"model": MODEL}, 0)
        router.wait_until_cached({"prompt": prompt})
        holder.fault, asked = status, len(holder.seen)
        reply = router.complete(prompt)
        assert (reply.status, len(holder.seen)) == (200, asked + 1)
        holder.fault = None
    assert (router.metric("retries_total", result="sent"), router.booked()) == (3, 0)


def test_a_busy_fleet_stays_ready_and_its_own_refusal_reaches_the_client(front, server):
    engines = [server(), server(), server()]
    router = front(engines)
    for engine in engines:
        engine.fault = 503
    replies = [router.complete() for _ in range(40)]
    assert {(r.status, r.raw, r.headers["Retry-After"]) for r in replies} == {
        (503, b"the engine's own words", "7")
    }
    assert sum(len(engine.seen) for engine in engines) < 80  # trying every worker would make it 120
    assert router.get("/ready").status == 200
    assert all(worker["healthy"] for worker in router.workers().values())


def test_the_routers_own_429_says_when_to_come_back(front, server):
    engine = server()
    router = front(
        [engine], "--set", "queue=first_come", "--set", "busy_requests=1", "--set", "queue_limit=1"
    )
    engine.fault = "hold"
    held = [router.send("POST", "/v1/completions", {"model": MODEL, "prompt": "hi"}) for _ in range(2)]
    until(lambda: router.metric("waiting") == 1)
    refused = router.complete()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    engine.fault = None
    assert [finish(each).status for each in held] == [200, 200]


def test_a_resting_worker_is_probed_by_the_router_and_not_by_a_client(front, server):
    bad, good = server(), server()
    router = front([bad, good], "--policy", "round_robin")
    bad.fault = 500
    until(lambda: router.complete() and not router.workers()[bad.name]["healthy"])
    bad.fault = None
    before = len(bad.seen)
    until(lambda: router.complete() and len(bad.seen) > before)
    assert json.loads(bad.seen[before].raw)["prompt"] == "ping"
    until(lambda: router.complete().headers["X-Kvbus-Worker"] == bad.name)


def test_a_worker_whose_events_have_stopped_is_avoided_while_another_is_live(front, server):
    frozen, live = server(), server()
    router = front([frozen, live], "--policy", "round_robin")
    frozen.ranks.pop().close()  # its HTTP server goes on answering
    frozen.routes["/kv_event_sources"] = None
    router.wait_for(1, "down")
    assert {router.complete().headers["X-Kvbus-Worker"] for _ in range(4)} == {live.name}
    router.post("/drain", worker=live.name)
    assert router.complete().headers["X-Kvbus-Worker"] == frozen.name


def test_a_rank_is_named_globally_once_the_engine_has_refused_its_local_number(front, server):
    engine = server(ranks=2, prefix_caching=False)
    sources, answer = engine.routes["/kv_event_sources"](), engine._answer
    engine.routes["/kv_event_sources"] = {rank + 2: source for rank, source in sources.items()}
    engine.simulated.choose_rank = lambda *_: engine.simulated.ranks[0]

    def as_the_rust_front_end(request, body):
        engine.fault = None if request.headers["X-data-parallel-rank"] in ("2", "3") else 400
        return answer(request, body)

    engine._answer = as_the_rust_front_end
    router = front([engine], "--policy", "round_robin")
    assert [router.complete().status for _ in range(4)] == [200] * 4
    assert sorted(seen.headers["X-data-parallel-rank"] for seen in engine.seen[1:]) == ["2", "2", "3", "3"]


def failing_in_streams(engine):
    """Its `events`, if it has any, are its answer to a stream."""
    answer = engine._answer
    engine.events = None

    async def stream(request, body):
        if not (engine.events and body.get("stream")):
            return await answer(request, body)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in engine.events:
            await response.write(b"data: %b\n\n" % json.dumps(event).encode())
        return response

    engine._answer = stream
    return engine


def test_an_error_in_a_stream_is_a_failure_and_is_retried_if_nothing_was_generated(front, server):
    engines = [failing_in_streams(server()) for _ in range(3)]
    router = front(engines)
    role, text = ({"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"content": "half"}))
    full, failed = ({"error": {"message": "the engine's own words", "code": code}} for code in (503, 500))

    def answer_after(holder, *events):
        prompt = f"{holder.port}: {TEXT}"
        holder.cache(list(prompt.encode()), {"model": MODEL}, 0)
        router.wait_until_cached({"prompt": prompt})
        holder.events = events
        reply = router.complete(prompt, stream=True)
        holder.events = None
        return reply.headers["X-Kvbus-Worker"] == holder.name, b"own words" in reply.raw

    assert answer_after(engines[0], role, failed) == (False, False)
    assert answer_after(engines[1], role, text, failed) == (True, True)
    assert answer_after(engines[2], full) == (False, False)
    until(lambda: [router.metric("proxied_total", outcome=each) for each in ("error", "busy")] == [2, 1])

    for engine in engines:
        engine.events = [failed]
    reply = router.complete("fails everywhere", stream=True)
    assert (reply.status, json.loads(reply.raw.removeprefix(b"data:"))) == (200, failed)
    tries = sum(b"everywhere" in seen.raw for engine in engines for seen in engine.seen)
    assert (tries, router.booked()) == (2, 0)


def test_a_worker_that_alone_refuses_the_key_or_the_model_rests_and_no_client_notices(front, server):
    wrong_key, wrong_model, *sound = engines = [server() for _ in range(4)]
    router = front(engines, "--policy", "round_robin")
    wrong_key.fault = 401
    wrong_model.fault = 404

    def healthy():
        return [router.workers()[engine.name]["healthy"] for engine in engines]

    assert {router.complete().status for _ in range(16)} == {200}
    until(lambda: router.complete().status == 200 and healthy() == [False, False, True, True])
    assert "fails requests that other workers answer (unauthorized)" in router.process.log

    for engine in sound:
        engine.fault = 401  # as for a client with a wrong key
    assert {router.complete().status for _ in range(12)} == {401}
    assert (healthy()[2:], router.get("/ready").status) == ([True, True], 200)


def test_a_prefill_stays_booked_after_a_streams_opening_events(front, api_server):
    engine = api_server()
    router = front([engine])
    engine.fault = "hold_midway"
    with closing(
        router.send("POST", "/v1/responses", {"model": MODEL, "input": TEXT, "stream": True})
    ) as client:
        assert client.getresponse().readline() == b"event: response.created\n"
        assert router.workers()[engine.name]["load"]["prefill_tokens"] > 0
