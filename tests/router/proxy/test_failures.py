import http.client
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.ports import free_endpoint
from harness.processes import toml
from harness.waiting import PATIENCE, listening, until
from support.rig import MODEL
from support.router import Router, finish

STREAM = {"model": MODEL, "prompt": "hi", "stream": True}


@pytest.mark.parametrize(("fault", "status"), [(500, 500), ("hang_up", 502), ("hold", 504)])
def test_a_failing_worker_leaks_nothing_is_not_retried_and_is_then_avoided(front, server, fault, status):
    bad, good = server(), server()
    router = front([bad, good], "--policy", "round_robin", "--timeout", "0.5" if fault == "hold" else "30")
    bad.fault = fault
    replies = [router.complete() for _ in range(10)]
    assert [reply.status for reply in replies if reply.headers["X-Kvbus-Worker"] == bad.name] == [status] * 3
    from_clients = [seen for seen in bad.seen if seen.body["prompt"] != "ping"]
    assert (len(from_clients), len(good.seen), router.booked()) == (3, 7, 0)


def test_a_stream_that_breaks_or_stalls_is_not_passed_off_as_whole(front, server):
    engine = server()
    router = front([engine], "--timeout", "1")
    for engine.fault in ("hang_up_midway", "hold_midway"):
        with pytest.raises(http.client.IncompleteRead):
            router.post("/v1/completions", **STREAM)
        assert router.booked() == 0


def test_a_client_that_leaves_cancels_its_request(front, server):
    engine = server()
    router = front([engine])
    for count, engine.fault in enumerate(("hold", "hold_midway"), 1):
        connection = router.send("POST", "/v1/completions", STREAM)
        until(lambda count=count: len(engine.seen) == count)
        if engine.fault == "hold_midway":
            with connection.getresponse() as response:
                assert b"one" in response.readline()
        load = {"requests": 1, "prefill_tokens": 2 if engine.fault == "hold" else 0, "decode_tokens": 2}
        assert router.workers()[engine.name]["load"] == load
        connection.close()
        until(lambda count=count: engine.cancelled == count and router.booked() == 0)
    assert router.workers()[engine.name]["healthy"]


def test_a_dead_worker_is_passed_over_and_with_none_left_it_is_a_503(front, server):
    engines = [server(), server()]
    router = front(engines, "--policy", "round_robin")
    engines[0].stop()
    assert [router.complete([1, 2]).status for _ in range(4)] == [200] * 4
    engines[1].stop()
    assert (router.complete().status, router.booked(), router.get("/ready").status) == (503, 0, 503)


def test_sigterm_lets_requests_finish(front, server):
    engine = server()
    router = front([engine])
    engine.fault = "hold_midway"
    running = router.send("POST", "/v1/completions", STREAM)
    until(lambda: engine.seen)
    router.process.terminate()
    until(lambda: not listening(router.port))
    engine.fault = None
    assert finish(running).raw.endswith(b"data: [DONE]\n\n")
    assert router.process.wait(PATIENCE) == 0


def test_an_engine_with_no_events_is_used_by_load(processes, server):
    engine = server()
    engine.events_on = False
    router = Router(processes, f"vllm={engine.url}").wait_for(1, "unheard")
    assert router.complete().status == 200
    until(lambda: router.get("/ready").status == 200)


def test_the_last_worker_taken_out_of_the_config_is_forgotten_though_it_runs(processes, server, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text(toml({}, [{"engine": "vllm", "url": server().url}]))
    router = Router(processes, "--config", config).wait_for(1)
    config.write_text("worker = []")
    until(lambda: not router.workers())
    assert router.complete().status == 503


@contextmanager
def traffic(router):
    """Gives a function that waits for more requests. None may fail."""
    statuses, stop, numbers = [], threading.Event(), itertools.count()

    def client():
        while not stop.wait(0.005):
            statuses.append(router.complete(f"{next(numbers)} " * 9, stream=len(statuses) % 2 == 0).status)

    def more():
        target = len(statuses) + 20
        until(lambda: len(statuses) > target)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            yield more
        finally:
            stop.set()
    assert [each.result() for each in clients] == [None] * 3
    assert (set(statuses), router.booked()) == ({200}, 0)


def test_replacing_every_worker_fails_no_request(processes, server, nats):
    def give_engine(sidecar):
        table = {"engine": "vllm", "url": (engine := server()).url}
        sidecar.config.write_text(toml({"bus": nats.address, "heartbeat": 0.2}, [table]))
        return engine, sidecar

    # All the programs start before the traffic does, which would leave them little CPU on a busy machine.
    sidecars = [processes.bridge(nats.address, heartbeat=0.2, worker=[]) for _ in range(4)]
    router = Router(processes, bus=nats.address)
    old = [give_engine(sidecars.pop()) for _ in range(2)]
    router.wait_for(2)
    with traffic(router) as more:
        for engine, sidecar in old:
            new, _ = give_engine(sidecars.pop())
            until(lambda new=new: new.seen)
            assert router.post("/drain", worker=engine.name).json[engine.name]["drained"]
            until(lambda name=engine.name: router.workers()[name]["load"]["requests"] == 0)
            served = len(engine.seen)
            more()
            assert len(engine.seen) == served
            engine.stop()
            sidecar.terminate()
            more()


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_restarting_the_bridge_fails_no_request(processes, server, ending):
    engines, bus = [server(), server()], free_endpoint()
    tables = [{"engine": "vllm", "url": engine.url} for engine in engines]
    bridge = processes.bridge(bus, *tables, heartbeat=0.2)
    router = Router(processes, bus=bus).wait_for(2)
    until(lambda: router.get("/ready").status == 200)  # only a router that has been ready stays so
    with traffic(router) as more:
        more()
        getattr(bridge, ending)()
        bridge.wait()
        router.wait_for(2, "unheard")
        served = [len(engine.seen) for engine in engines]
        until(lambda: all(len(engine.seen) > count for engine, count in zip(engines, served, strict=True)))
        assert router.get("/ready").status == 200
        processes.bridge(bus, *tables, heartbeat=0.2)
        router.wait_for(2)
        more()
