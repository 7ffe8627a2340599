"""Engines' own load, sleep, drains, several routers and remembered conversations, with real processes."""

import json

import pytest

import kvbus
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.waiting import until
from support.rig import MODEL
from support.router import Router, finish
from support.serving import tokenize
from support.vllm import CLEARED, batch


def metrics(running=0, waiting=0, awake=1):
    labels = f'engine="0",model_name="{MODEL}"'
    return f"""# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{{{labels}}} {running}.0
vllm:num_requests_waiting{{{labels}}} {waiting}.0
vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} 99.0
vllm:kv_cache_usage_perc{{{labels}}} 0.25
vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {awake}.0
vllm:engine_sleep_state{{{labels},sleep_state="discard_all"}} 0.0
vllm:cache_config_info{{block_size="16",engine="0",num_gpu_blocks="1000"}} 1.0
""".encode()


@pytest.fixture
def fleet(processes, server):
    """Two engines, and a function that starts their bridge."""
    engines = [server(routes={"/metrics": metrics()}) for _ in range(2)]

    def bridge(bus, **settings):
        tables = ({"engine": "vllm", "url": engine.url} for engine in engines)
        return processes.bridge(bus, *tables, heartbeat=0.05, load_interval=0.05, **settings)

    return engines, bridge


def new_chats(router, count=6):
    return {
        router.complete(f"{n} is the topic of this new chat").headers["X-Kvbus-Worker"] for n in range(count)
    }


def test_others_traffic_and_sleep_are_seen_and_avoided(processes, fleet):
    (busy, idle), bridge = fleet
    bridge(bus := free_endpoint())
    router = Router(processes, bus=bus).wait_for(2)
    busy.routes["/metrics"] = metrics(running=7, waiting=2)
    load = {"running": 7, "waiting": 2, "kv_used": 0.25, "capacity_tokens": 16_000, "asleep": False}
    until(lambda: router.workers()[busy.name]["engine_load"] == load)
    assert new_chats(router) == {idle.name}
    rows = json.loads(run_kvbus("top", "--json", "--bus", bus).stdout)
    assert {row["worker"]: row["load"]["running"] for row in rows} == {busy.name: 7, idle.name: 0}

    prompt = list(b"0 is the topic of this new chat")
    with kvbus.connect(bus) as index:
        until(lambda: index.match(prompt, MODEL) == {idle.name: 16})
        assert index.workers()[busy.name].load == kvbus.EngineLoad(**load)
        idle.routes["/metrics"] = metrics(awake=0)
        until(lambda: router.workers()[idle.name]["asleep"] and index.workers()[idle.name].asleep)
        assert (new_chats(router), idle.name in index.match(prompt, MODEL)) == ({busy.name}, False)
    idle.routes["/metrics"] = metrics()
    until(lambda: not router.workers()[idle.name]["asleep"])
    assert router.complete("x" * 500).headers["X-Kvbus-Worker"] == idle.name


def test_a_drain_outlasts_the_bridge_and_reaches_a_later_router(processes, fleet, bus_address, tmp_path):
    (drained, other), bridge = fleet
    first = bridge(bus_address, checkpoint=str(tmp_path / "state"))
    early = Router(processes, bus=bus_address).wait_for(2)
    done = run_kvbus("drain", drained.name, "--bus", bus_address)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{drained.name}: drained\n", "")
    until(lambda: early.workers()[drained.name]["drained"])
    assert new_chats(early) == {other.name}

    first.kill()
    first.wait()
    bridge(bus_address, checkpoint=str(tmp_path / "state"))
    late = Router(processes, bus=bus_address).wait_for(2)
    assert new_chats(late) == {other.name}
    assert run_kvbus("drain", drained.name, "--undo", "--bus", bus_address).returncode == 0
    until(lambda: not late.workers()[drained.name]["drained"])
    other.routes["/metrics"] = metrics(running=5)
    until(lambda: late.workers()[other.name]["engine_load"]["running"])
    assert late.complete("x" * 500).headers["X-Kvbus-Worker"] == drained.name


def test_one_rank_stays_drained_when_its_table_is_edited(processes, server):
    engine, bus = server(ranks=2), free_endpoint()
    bridge = processes.bridge(bus, {"engine": "vllm", "url": engine.url}, heartbeat=0.05)
    with kvbus.connect(bus) as index:

        def drained():
            return {each.rank: (each.drained, each.role) for each in index.workers().values()}

        until(lambda: len(drained()) == 2)
        assert "keeps no checkpoint" in run_kvbus("drain", engine.name, "--bus", bus).stderr
        run_kvbus("drain", f"{engine.name}/0", "--undo", "--bus", bus)
        bridge.config.write_text(bridge.config.read_text() + '\nrole = "prefill"\n')
        until(lambda: drained() == {0: (False, "prefill"), 1: (True, "prefill")}, drained)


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


def test_a_router_avoids_the_worker_that_another_has_just_loaded(processes, fleet, bus_address):
    engines, bridge = fleet
    for engine in engines:
        del engine.routes["/metrics"]  # so only the exchange can tell
        engine.fault = "hold"
    bridge(bus_address)
    one, other = (Router(processes, bus=bus_address).wait_for(2) for _ in range(2))
    held = one.send("POST", "/v1/completions", {"model": MODEL, "prompt": "x" * 9000, "stream": True})
    loaded = until(lambda: next((engine for engine in engines if engine.seen), None))

    def choices():
        return {other.post("/select", model=MODEL, token_ids=[n] * 99).json["worker"] for n in range(8)}

    until(lambda: loaded.name not in choices())
    loaded.fault = None
    assert finish(held).status == 200
    until(lambda: loaded.name in choices())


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


def test_a_captured_trace_has_no_secrets_and_replays_to_the_same_reuse(server, front, tmp_path):
    trace = tmp_path / "trace.jsonl"
    router = front([server()], "--trace", trace)
    cached = asked = 0
    for turn in range(1, 4):
        for salt in ("pepper", "paprika"):
            usage = router.complete("confidential " * 9 * turn, cache_salt=salt).json["usage"]
            cached, asked = (
                cached + usage["prompt_tokens_details"]["cached_tokens"],
                asked + usage["prompt_tokens"],
            )
    until(lambda: len(trace.read_text().splitlines()) == 6)
    keys = {"timestamp", "input_length", "output_length", "cached_tokens", "hash_tokens", "hash_ids"}
    assert all(json.loads(line).keys() == keys for line in trace.read_text().splitlines())
    flags = "--workers", 1, "--block-size", 16, "--policy", "kv", "--concurrency", 1, "--json"
    assert json.loads(run_kvbus("replay", trace, *flags).stdout)["kv"]["reuse"] == pytest.approx(
        cached / asked, abs=1e-4
    )
