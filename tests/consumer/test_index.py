"""`kvbus.connect`, as a router uses it."""

import gc
import os
import subprocess
import sys
import threading

import pytest

import kvbus
from harness.ports import free_endpoint
from harness.waiting import caught_up, until
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, B, batch, stored, worker


def test_a_dead_bus_gives_empty_answers_one_warning_and_a_reason(caplog):
    address = free_endpoint()
    with kvbus.connect(address) as index:
        with pytest.raises(TimeoutError, match=f"nothing answers at {address}"):
            index.wait_ready(timeout=0.5)
        assert [index.match(A + END, model=MODEL) for _ in range(3)] == [{}] * 3
        assert not index.ready
        with pytest.raises(ValueError, match="outside"):
            index.match([2**32], model=MODEL)
    assert [address in record.message for record in caplog.records] == [True]


async def test_nats_with_no_bridge_is_ready_and_empty(nats):
    async with kvbus.connect(nats.address) as index:
        await index.wait_ready_async(timeout=30)
        assert (index.ready, index.workers()) == (True, {})


def test_one_index_follows_several_buses(nats, processes):
    addresses = [free_endpoint(), nats.address]
    with ZmqEngine() as one, ZmqEngine() as two, kvbus.connect(addresses) as index:
        for name, address, engine in zip("ab", addresses, (one, two), strict=True):
            processes.bridge(address, worker(engine, name))
            engine.wait_for_subscriber()
            engine.publish(batch(stored([1], A)))
            caught_up(index, name, 1)
        assert index.match(A + B, model=MODEL) == {"a": 16, "b": 16}
    assert index.match(A + B, model=MODEL) == {}


def test_the_secret_must_be_the_bridges(processes, bus, engine):
    with kvbus.connect(bus, secret=b"right") as right, kvbus.connect(bus) as wrong:
        processes.bridge(bus, worker(engine), env={"KVBUS_SECRET": "right"})
        engine.wait_for_subscriber()
        engine.publish(batch(stored([1], A)))
        caught_up(right, "w", 1)
        assert right.match(A + END, model=MODEL) == {"w": 16}
        assert until(wrong.workers)["w"].state == "wrong_secret"
        with pytest.raises(TimeoutError, match="another secret"):
            wrong.wait_ready(timeout=1)


@pytest.mark.parametrize("address", ["localhost:7600", "http://a:1", "tcp://a", "tcp://a:65535", []])
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(ValueError, match=r"tcp://127\.0\.0\.1:7600|lower port"):
        kvbus.connect(address)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_use_after_a_fork_is_an_error():
    with kvbus.connect(free_endpoint()) as index:
        if (child := os.fork()) == 0:
            try:
                index.match(A, model=MODEL)
            except RuntimeError as error:
                os._exit(7 if "fork" in str(error) else 1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_an_abandoned_index_stops_its_thread():
    before = set(threading.enumerate())
    index = kvbus.connect(free_endpoint())
    (thread,) = set(threading.enumerate()) - before
    del index
    gc.collect()
    until(lambda: not thread.is_alive())


def test_a_consumer_loads_no_plugin_and_exits_with_an_open_index():
    program = f"import sys, kvbus; kvbus.connect({free_endpoint()!r}); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert not [name for name in done.stdout.split() if name.startswith(("kvbus_", "kvbus.plugin", "pluggy"))]


def test_it_keeps_only_the_models_that_it_asks_for(bus_address, processes):
    history = [batch(stored([1], A))]
    with (
        ZmqEngine(history=history) as a,
        ZmqEngine(history=history) as b,
        kvbus.connect(bus_address) as every,
    ):
        processes.bridge(bus_address, worker(a, "a", replay=True), worker(b, "b", replay=True, model="other"))
        until(lambda: every.match(A + END, MODEL) and every.match(A + END, "other"))
        with kvbus.connect(bus_address, models=["other"]) as index:
            index.wait_ready(timeout=30)
            assert (list(index.workers()), index.match(A + END, "other")) == (["b"], {"b": 16})
