"""A consumer survives a lack of descriptors, and an exception in its thread."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.waiting import until
from kvbus.consumer.follower import Follower
from support.rig import MODEL
from support.vllm import END, A, worker

# It frees one descriptor at a time, so that each step of connecting meets the limit in turn.
CONSUMER = """
import logging, os, resource, sys
import kvbus, kvbus.consumer.index
from kvbus.net import zmq_sockets
from support.vllm import A, END, MODEL
from harness.waiting import until

logging.disable()
kvbus.consumer.ingest._RESTART_DELAY = zmq_sockets.RECONNECT_DELAY = 0.001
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


def test_a_consumer_recovers_from_a_lack_of_descriptors_at_any_step(processes, bus, warm_engine):
    processes.bridge(bus, worker(warm_engine, replay=True), heartbeat=0.1).wait_for_log("w: live")
    command = [sys.executable, "-c", CONSUMER, bus]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_ingest_thread_outlives_an_exception_and_owns_up_if_it_dies(
    processes, monkeypatch, caplog, bus, warm_engine, index
):
    faults, tick = [], Follower.tick

    def faulty_tick(follower):
        if faults:
            raise faults.pop()
        tick(follower)

    monkeypatch.setattr(Follower, "tick", faulty_tick)
    processes.bridge(bus, worker(warm_engine, replay=True))
    until(lambda: index.match(A + END, MODEL))
    faults.append(MemoryError)
    until(lambda: "could not follow the bus (MemoryError" in caplog.text)
    until(lambda: index.match(A + END, MODEL))
    assert not index.follower.abandoned
    faults.append(SystemExit)
    until(lambda: index.follower.abandoned and not index.workers())
