"""Engines' own load, sleep, drains and other routers' load, with real processes."""

import json

import pytest

import kvbus
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.waiting import until
from support.rig import MODEL
from support.router import Router, finish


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
        assert run_kvbus("drain", engine.name, "--bus", bus).returncode == 0
        run_kvbus("drain", f"{engine.name}/0", "--undo", "--bus", bus)
        bridge.config.write_text(bridge.config.read_text() + '\nrole = "prefill"\n')
        until(lambda: drained() == {0: (False, "prefill"), 1: (True, "prefill")}, drained)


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
