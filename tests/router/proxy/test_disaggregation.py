"""The proxy before prefill and decode workers of each engine."""

import http.client
import json
import signal
import threading
import time
from functools import partial
from itertools import count, product

import pytest

from harness.waiting import PATIENCE, until
from support.disaggregated import Fabric, Sglang, Trtllm, Vllm
from support.doctoring import doctor
from support.rig import MODEL
from support.router import Router, finish

_prompts = count()
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def new_prompt():
    return f"{next(_prompts):08} is the number of a prompt that is long enough to fill some blocks"


def workers_of(reply):
    return reply.headers["X-Kvbus-Prefill-Worker"], reply.headers["X-Kvbus-Worker"]


@pytest.fixture
def fleet(processes, server):
    """Starts a stand-in for each role, and a router before them."""

    def start(kind, roles, *arguments, lease_seconds=30, env=None):
        fabric = Fabric(lease_seconds)
        workers = [server(kind, fabric=fabric, role=role) for role in roles.split()]
        router = Router(processes, *(each.argument for each in workers), *arguments, env=env)
        return router.wait_for(len(workers)), fabric, *workers

    return start


def test_the_prefill_worker_is_chosen_by_cache_and_its_hit_is_the_one_compared(fleet, tmp_path):
    log = tmp_path / "access.log"
    roles = "prefill prefill decode decode"
    router, fabric, *workers = fleet(Vllm, roles, "--set", "decode_tail_tokens=0", "--access-log", log)
    for fields in ({}, STREAM):
        prompt = new_prompt()
        first = router.complete(prompt, **fields)
        holder = workers_of(first)[0]
        ask = {"model": MODEL, "token_ids": list(prompt.encode())}
        until(
            lambda ask=ask, name=holder: router.post("/match", **ask).json.get(name, {}).get("tokens") == 64
        )
        later = [router.complete(prompt, **fields) for _ in range(2)]
        assert [workers_of(reply)[0] for reply in later] == [holder] * 2
        assert {workers_of(reply)[1] for reply in later} == {each.name for each in workers[2:]}
        for reply, hit in ((first, "0"), (later[0], "64")):
            assert b"two" in reply.raw
            assert (
                reply.headers["X-Kvbus-Predicted-Tokens"]
                == reply.headers["X-Kvbus-Prefill-Cached-Tokens"]
                == hit
            )
    assert fabric.pulls == [True] * 6
    handed = workers[2].seen[0].body["kv_transfer_params"]
    assert handed == {"id": handed["id"], "blocks": [[2**63 + 1]], "later": None, "at": 0.1}
    assert router.metric("comparisons_total") == router.metric("comparisons_total", verdict="agrees") == 6
    assert router.metric("hand_offs_total", result="done", prefill_worker=holder, worker=workers[2].name) >= 1
    line = json.loads(until(lambda: log.read_text().splitlines()[5:])[0])
    assert (line["prefill_worker"], line["worker"], line["reported_tokens"]) == (*workers_of(later[1]), 64)


def test_a_decode_worker_serves_alone_when_a_hand_off_does_not_pay_or_cannot_be_right(fleet):
    router, fabric, prefill, decode = fleet(Vllm, "prefill decode")
    prompt, forged = new_prompt(), {"kv_transfer_params": {"id": 1, "remote_host": "elsewhere"}}
    assert workers_of(router.complete(prompt, **forged)) == (prefill.name, decode.name)
    ask = {"model": MODEL, "token_ids": list(prompt.encode())}
    until(lambda: router.post("/match", **ask).json.get(decode.name, {}).get("tokens") == 64)

    held = router.complete(prompt + " and a tail", **forged)
    assert (workers_of(held), held.headers["X-Kvbus-Predicted-Tokens"]) == ((None, decode.name), "64")
    assert workers_of(router.complete(prompt + " and a long tail" * 9))[0] == prefill.name
    for fields in ({"n": 2}, {"prompt_logprobs": 0}, {"prompt": ["one", "two"]}):
        router.complete(**{"prompt": new_prompt()} | forged | fields)
        assert "kv_transfer_params" not in decode.seen[-1].body
    router.post("/drain", worker=prefill.name)
    assert workers_of(router.complete(new_prompt())) == (None, decode.name)
    router.post("/drain", worker=prefill.name, drained=False)
    prefill.stop()
    assert workers_of(router.complete(new_prompt())) == (None, decode.name)

    assert (len(prefill.seen), fabric.pulls, router.booked()) == (2, [True] * 2, 0)
    results = {"cached": 1, "cannot_split": 3, "no_usable_pair": 2}
    assert {key: router.metric("hand_offs_total", result=key) for key in results} == results


@pytest.mark.parametrize("kind", [Vllm, Sglang, Trtllm])
def test_each_leg_may_fail_stall_or_be_left_at_each_step_and_nothing_leaks(fleet, kind):
    router, fabric, prefill, decode = fleet(kind, "prefill decode")

    def settles():
        until(lambda: (router.booked(), prefill.open_requests, decode.open_requests) == (0, 0, 0))
        prefill.fault = decode.fault = None
        reply = router.complete(new_prompt())  # this also shows that a worker's failures are not in a row
        assert (reply.status, workers_of(reply)) == (200, (prefill.name, decode.name))

    for leg, fault, fields in product(
        (prefill, decode), (400, 500, "hang_up", "hang_up_midway"), ({}, STREAM)
    ):
        leg.fault, before = fault, len(leg.seen)
        try:
            reply = router.complete(new_prompt(), **fields)
            # SGLang's prefill worker answers after the transfer, and only a stream has a midway on the other.
            is_too_late = fault == "hang_up_midway" and (kind is Sglang if leg is prefill else not fields)
            assert reply.status == (fault if isinstance(fault, int) else 502) or is_too_late
            assert workers_of(reply) == (prefill.name, decode.name)
        except http.client.IncompleteRead:
            assert (leg, fault) == (decode, "hang_up_midway")
        assert len(leg.seen) == before + 1
        settles()

    for leg, fault in product((prefill, decode), ("hold", "hold_midway")):
        leg.fault, before = fault, len(leg.seen)
        connection = router.send("POST", "/v1/completions", {"model": MODEL, "prompt": new_prompt()} | STREAM)
        until(lambda leg=leg, before=before: len(leg.seen) > before)
        if (leg, fault) == (decode, "hold_midway"):
            with connection.getresponse() as response:
                assert b"one" in response.readline()
        connection.close()
        settles()
    assert all(fabric.pulls)


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_a_silent_leg_times_out_and_ends_the_other(fleet, kind):
    router, _, prefill, decode = fleet(kind, "prefill decode", "--timeout", "0.5")
    for leg in prefill, decode:
        leg.fault = "hold"
        assert router.complete(new_prompt()).status in (503, 504)  # 503 if a busy machine delays the check
        until(lambda: (router.booked(), prefill.open_requests, decode.open_requests) == (0, 0, 0))
        leg.fault = None


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_a_refused_or_unreachable_leg_makes_both_start_again(fleet, kind):
    router, fabric, *workers = fleet(kind, "prefill prefill decode decode", "--policy", "round_robin")
    good = workers[1].name, workers[3].name
    workers[0].fault = workers[2].fault = 503
    assert [workers_of(router.complete(new_prompt())) for _ in range(3)] == [good] * 3
    assert workers[0].seen and workers[2].seen
    handed = [
        seen.body.get("bootstrap_room") or seen.body["kv_transfer_params"]["id"]
        for each in workers[2:]
        for seen in each.seen
    ]
    assert len(set(handed)) == len(handed)
    workers[0].stop()
    workers[2].stop()
    assert [workers_of(router.complete(new_prompt())) for _ in range(3)] == [good] * 3
    until(lambda: (router.booked(), workers[1].open_requests, workers[3].open_requests) == (0, 0, 0))
    assert all(fabric.pulls)


def test_a_hand_off_is_never_used_after_its_lease(fleet):
    router, fabric, prefill, decode = fleet(Vllm, "prefill decode", lease_seconds=1)

    def after_the_lease(count):
        until(
            lambda: (
                len(fabric.pinned) == count
                and all(end < time.monotonic() for _, end in fabric.pinned.values())
            )
        )

    def served(connection, prefills):
        reply = finish(connection)
        assert (reply.status, b"two" in reply.raw, all(fabric.pulls)) == (200, True, True)
        assert len(prefill.seen) >= prefills
        prefill.seen.clear()
        decode.seen.clear()
        fabric.pinned.clear()

    def ask(**fields):
        return router.send(
            "POST", "/v1/completions", {"model": MODEL, "prompt": list(new_prompt().encode())} | fields
        )

    # The router is paused while the prefill worker's answer is on its way.
    prefill.on_prefill = lambda: router.process.send_signal(signal.SIGSTOP)
    connection = ask()
    after_the_lease(1)
    prefill.on_prefill = lambda: None
    router.process.send_signal(signal.SIGCONT)
    served(connection, 2)

    # The decode worker's whole server is frozen.
    thaw = threading.Event()
    decode.freeze(until=thaw)
    connection = ask()
    after_the_lease(2)
    thaw.set()
    served(connection, 2)

    # The decode worker has the request, and does not begin it. After two tries it is sent no hand-off.
    decode.fault = "hold"
    connection = ask(**STREAM)
    after_the_lease(2)
    until(lambda: any("kv_transfer_params" not in seen.body for seen in decode.seen))
    until(lambda: decode.open_requests == 1)
    decode.fault = None
    served(connection, 2)
    assert router.booked() == 0 and router.metric("hand_offs_total", result="late") >= 4


def test_a_release_that_would_read_late_is_handed_only_what_is_known_to_be_in_time(fleet):
    old_release = partial(Vllm, routes={"/version": {"version": "0.30.0"}})
    router, fabric, prefill, decode = fleet(old_release, "prefill decode", lease_seconds=2)
    assert workers_of(router.complete(new_prompt())) == (None, decode.name)
    router.process.wait_for_log("upgrade the engines")
    until(lambda: router.complete(new_prompt(), **STREAM).status == 200 and fabric.pulls)

    fabric.pinned.clear()
    prefill.fault = "hold_midway"  # its answer is held up after the lease has begun
    connection = router.send("POST", "/v1/completions", {"model": MODEL, "prompt": new_prompt()} | STREAM)
    until(lambda: any(end < time.monotonic() for _, end in fabric.pinned.values()))
    prefill.fault = None
    assert b"two" in finish(connection).raw
    assert (all(fabric.pulls), "kv_transfer_params" in decode.seen[-1].body) == (True, False)


def test_a_request_leaves_a_decode_worker_that_stays_frozen(fleet):
    router, fabric, _, frozen, other = fleet(
        Vllm, "prefill decode decode", "--policy", "round_robin", lease_seconds=1
    )
    thaw = threading.Event()
    frozen.freeze(until=thaw)
    try:
        while not router.metric("hand_offs_total", result="late", worker=frozen.name):
            reply = router.complete(list(new_prompt().encode()))
            assert (reply.status, reply.headers["X-Kvbus-Worker"]) == (200, other.name)
    finally:
        thaw.set()
    assert (all(fabric.pulls), frozen.seen) == (True, [])


def test_only_workers_of_one_release_are_paired_and_many_pairs_make_few_series(processes, server):
    fabric = Fabric()
    roles = [("prefill", "0.35.0"), ("prefill", "0.36.0")] * 3 + [("decode", "0.35.0"), ("decode", "0.36.0")]
    workers = [
        server(Vllm, fabric=fabric, role=role, routes={"/version": {"version": it}}) for role, it in roles
    ]
    releases = {worker.name: worker.routes["/version"]["version"] for worker in workers}
    router = Router(processes, *(each.argument for each in workers)).wait_for(len(workers))
    for _ in range(16):
        prefill, decode = workers_of(router.complete(new_prompt()))
        assert releases[prefill] == releases[decode]
    until(lambda: router.metric("hand_offs_total", result="done", prefill_worker="*") == 16)


def test_a_stream_that_has_only_opened_is_still_guarded(fleet):
    router, fabric, _, decode = fleet(Vllm, "prefill decode", lease_seconds=1)
    decode.fault = "hold_after_opening"
    connection = router.send("POST", "/v1/responses", {"model": MODEL, "input": new_prompt(), "stream": True})
    until(lambda: decode.seen)
    decode.ranks[0].close()  # as when its core freezes
    until(
        lambda: (
            any("kv_transfer_params" not in seen.body for seen in decode.seen) and decode.open_requests == 1
        )
    )
    decode.fault = None
    reply = finish(connection)
    assert (reply.raw.count(b"event: response.created"), b"two" in reply.raw, fabric.pulls) == (1, True, [])
    router.process.wait_for_log("longer lease")


def test_requests_wait_for_a_decode_worker_before_they_are_prefilled(fleet):
    queue = "--set", "queue=first_come", "--set", "busy_requests=1"
    router, fabric, prefill, decode = fleet(Vllm, "prefill decode", *queue)
    decode.fault = "hold"
    body = {"model": MODEL}
    sent = [router.send("POST", "/v1/completions", body | {"prompt": new_prompt()}) for _ in range(3)]
    until(lambda: decode.seen and router.metric("waiting") == 2)
    assert len(prefill.seen) == 1
    sent.pop().close()
    decode.fault = None
    assert [finish(connection).status for connection in sent] == [200] * 2
    until(lambda: router.booked() == 0)
    assert all(fabric.pulls)


def test_a_mixed_fleet_uses_every_worker_and_pairs_only_those_of_one_engine(processes, server):
    fabric = Fabric()
    layout = {Vllm: "prefill decode aggregated", Sglang: "prefill decode", Trtllm: "prefill"}
    workers = {
        (k, role): server(k, fabric=fabric, role=role)
        for k, roles in layout.items()
        for role in roles.split()
    }
    router = Router(processes, *(each.argument for each in workers.values()), "--policy", "round_robin")
    router.wait_for(len(workers))
    expected = {(workers[kind, "prefill"].name, workers[kind, "decode"].name) for kind in (Vllm, Sglang)}
    expected.add((None, workers[Vllm, "aggregated"].name))
    assert {workers_of(router.complete(new_prompt())) for _ in range(6)} == expected
    assert fabric.pulls == [True] * 4


def test_sglang_is_found_by_its_url_and_cannot_decode_alone(fleet):
    router, _, prefill, decode = fleet(Sglang, "prefill decode")
    body = {"model": MODEL, "prompt": "hi", "bootstrap_host": "elsewhere", "routed_dp_rank": 3}
    assert (
        router.call("POST", "/v1/completions", body, **{"X-Override-Bootstrap-Host": "elsewhere"}).status
        == 200
    )
    for seen in (*prefill.seen, *decode.seen):
        assert b"elsewhere" not in seen.raw and "routed_dp_rank" not in seen.body
        assert "X-Override-Bootstrap-Host" not in seen.headers
    assert router.post("/tokenize", model=MODEL, prompt="hi").json == {"tokens": [104, 105]}
    for fields in ({"echo": True, "logprobs": 1}, {"n": 2}):
        refused = router.complete(**fields)
        assert (refused.status, "aggregated" in refused.json["error"]["message"]) == (422, True)

    # Once the decode worker has its blocks, the client does not wait for the prefill worker's answer.
    prefill.fault = "hold_midway"
    assert b"two" in router.complete(**STREAM).raw
    prefill.fault = None
    until(lambda: (router.booked(), router.metric("hand_offs_total", result="done")) == (0, 2))
    prefill.stop()
    assert router.complete().status == 503
    until(lambda: (router.booked(), decode.open_requests) == (0, 0))


def test_trtllm_signs_its_hand_off_and_may_finish_in_the_prefill(fleet):
    router, fabric, prefill, decode = fleet(Trtllm, "prefill decode", env={"KVBUS_TRTLLM_AUTH_KEY": "shared"})
    decode.key = b"shared"
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}]}
    assert router.post("/v1/chat/completions", **chat).json["choices"][0]["message"]["content"] == "one two"
    prefill.finish_reason = "stop"
    whole = router.post("/v1/chat/completions", **chat)
    assert whole.json["choices"] == [{"index": 0, "finish_reason": "stop", "message": {"content": "one"}}]
    stream = router.post("/v1/chat/completions", **chat, **STREAM)
    *events, done = (line.removeprefix("data: ") for line in stream.raw.decode().split("\n\n")[:-1])
    first, last = map(json.loads, events)
    assert (stream.headers["Content-Type"], done) == ("text/event-stream", "[DONE]")
    assert (first["choices"][0]["delta"], last["usage"]) == (
        {"content": "one"},
        whole.json["usage"] | last["usage"],
    )
    assert (len(decode.seen), fabric.pulls, router.booked()) == (1, [True], 0)


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_the_doctor_tries_one_hand_off(server, kind):
    fabric = Fabric()
    prefill, decode = (server(kind, fabric=fabric, role=role) for role in ("prefill", "decode"))
    wait = 0.2 if kind is Sglang else PATIENCE  # that stand-in stores nothing

    def probe(*workers):
        report = None

        def has_reached_them():  # a short wait may end before the events' sockets have connected
            nonlocal report
            report = doctor(*(each.argument for each in workers), "--probe", wait=wait)
            return "unreachable" not in report

        until(has_reached_them)
        return report

    report = probe(prefill, decode)
    assert (report["hand_off"]["level"], "cannot_probe" in report, all(fabric.pulls)) == ("ok", False, True)
    assert "no_partner" in probe(prefill).warnings
    broken = server(kind, fabric=fabric, role="decode")
    broken.fault = 500
    tried = [each for each in probe(prefill, decode, broken).all if each["code"] == "hand_off"]
    assert {each["level"]: broken.name in each["text"] for each in tried} == {"ok": False, "fault": True}
    until(lambda: prefill.open_requests == 0)
