"""Running out of descriptors is survived or explained, and queues are bounded in bytes."""

import asyncio
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import kvbus
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.processes import toml
from harness.waiting import until, until_async
from kvbus.consumer.follower import Follower
from kvbus.net import spool
from kvbus.net.zmq_sockets import Subscriber
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, batch, stored, worker

# It frees one descriptor at a time, so that each step of connecting meets the limit in turn.
CONSUMER = """
import logging, os, resource, sys
import kvbus, kvbus.consumer.index
from kvbus.net import zmq_sockets
from support.vllm import A, END, MODEL
from harness.waiting import until

logging.disable()
kvbus.consumer.index._RESTART_DELAY = zmq_sockets._RECONNECT_DELAY = 0.001
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
held = []

def exhaust():
    try:
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        pass

def recover():
    while held:
        os.close(held.pop())
        try:
            return index.wait_ready(0.03)
        except TimeoutError:
            pass

for attempt in ("with no ZMQ context yet", "with one"):
    exhaust()
    with kvbus.connect(sys.argv[1]) as index:
        recover()
        until(lambda: index.match(A + END, MODEL))
"""


def test_a_consumer_recovers_from_a_lack_of_descriptors_at_any_step(processes):
    bus = free_endpoint()
    with ZmqEngine(history=[batch(stored([1], A))]) as engine:
        processes.bridge(bus, worker(engine, replay=True), heartbeat=0.1).wait_for_log("w: live")
        command = [sys.executable, "-c", CONSUMER, bus]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_bridge_that_is_out_of_descriptors_reaches_its_engine_afterwards(processes):
    bus = free_endpoint()
    with kvbus.connect(bus) as index:
        with ZmqEngine() as old:
            bridge = processes.bridge(bus, worker(old, replay=True))
            until(lambda: [each.state for each in index.workers().values()] == ["live"])
            limits = resource.prlimit(bridge.pid, resource.RLIMIT_NOFILE)
            resource.prlimit(bridge.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        bridge.wait_for_log("may open only 3")
        with ZmqEngine(old.events, old.replay, history=[batch(stored([1], A))]):
            resource.prlimit(bridge.pid, resource.RLIMIT_NOFILE, limits)
            until(lambda: index.match(A + END, MODEL))


def test_a_bridge_says_how_many_descriptors_it_needs(tmp_path):
    tables = [
        {"name": f"w{n}", "engine": "vllm", "model": MODEL, "events": f"ipc://{tmp_path}/{n}"}
        for n in range(50)
    ]
    (path := tmp_path / "kvbus.toml").write_text(toml({"bus": free_endpoint()}, tables))
    done = run_kvbus(
        "bridge", "--config", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    )
    assert done.returncode == 2
    assert "needs 432 file descriptors for its 50 engines" in done.stderr


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_ingest_thread_outlives_an_exception_and_owns_up_if_it_dies(processes, monkeypatch, caplog):
    bus, faults, tick = free_endpoint(), [], Follower.tick

    def faulty_tick(follower):
        if faults:
            raise faults.pop()
        tick(follower)

    monkeypatch.setattr(Follower, "tick", faulty_tick)
    with ZmqEngine(history=[batch(stored([1], A))]) as engine, kvbus.connect(bus) as index:
        processes.bridge(bus, worker(engine, replay=True))
        until(lambda: index.match(A + END, MODEL))
        faults.append(MemoryError)
        until(lambda: "could not follow the bus (MemoryError" in caplog.text)
        until(lambda: index.match(A + END, MODEL))
        assert not index._follower.abandoned
        faults.append(SystemExit)
        until(lambda: index._follower.abandoned and not index.workers())


@pytest.mark.parametrize("bind", [False, True])
def test_unread_messages_are_bounded_in_bytes(bind, monkeypatch):
    """A reader that connects leaves the rest with the sender. One that binds cannot, and reports a break."""
    monkeypatch.setattr(spool, "MOST_BYTES", 1 << 20)
    address, count, received, connections, paused = free_endpoint(), 300, [], [], threading.Event()

    async def scenario(engine):
        paused.set()
        subscriber = Subscriber(
            address,
            [b""],
            on_message=lambda frames: received.append(int.from_bytes(frames[1])),
            on_connection=connections.append,
            bind=bind,
            paused=paused.is_set,
            rcvhwm=0 if bind else 4,
        )
        try:
            await asyncio.to_thread(engine.wait_for_subscriber)
            for _ in range(count):
                engine.publish(bytes(100_000))
            await until_async(lambda: False in connections or (not bind and spool._usage.now >= 1 << 20))
            assert spool._usage.now < 1_200_000
            assert not received
            paused.clear()
            if not bind:
                await until_async(lambda: len(received) == count)
                assert received == list(range(count))
        finally:
            subscriber.close()
        assert spool._usage.now == 0

    with ZmqEngine(address, connect=bind) as engine:
        asyncio.run(scenario(engine))
