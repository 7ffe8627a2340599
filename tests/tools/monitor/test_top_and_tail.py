"""`kvbus top` and `kvbus tail`."""

import asyncio
import json
import os
import pty
import signal
import subprocess

import kvbus as library
from harness.processes import KVBUS, kvbus
from harness.waiting import caught_up, until
from kvbus.consumer.bus_listener import BusListener
from kvbus.stream import codec
from kvbus.stream.messages import Description, Goodbye, Heartbeat
from kvbus.tools.monitor.rows import HeartbeatTracker
from support import vllm
from support.engines import ZmqEngine
from support.models import prefix_hash
from support.rig import MODEL

A, B, C = vllm.A, vllm.B, vllm.C
NAME = "[bold]w\x1b[2J"


def test_top_shows_each_worker(processes, bus, engine, index):
    options = {"silent_tiers": False, "offload_loads": True}
    processes.bridge(bus, vllm.worker(engine, NAME, options=options), heartbeat=0.05)
    engine.wait_for_subscriber()
    engine.publish(vllm.batch(vllm.stored([9], C)))
    engine.publish(b"", lose=True)
    offloaded = vllm.stored([3], B), vllm.stored([3], [], block_size=0, medium="CPU"), vllm.removed(3)
    evicted = vllm.removed(4, medium="CPU")  # a tier that has announced no eviction is in doubt
    engine.publish(vllm.batch(vllm.stored([1, 2], A + B), *offloaded, evicted))
    caught_up(index, NAME, 2)
    (row,) = json.loads(kvbus("top", "--bus", bus, "--json").stdout)
    table = kvbus("top", "--bus", bus).stdout

    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*KVBUS, "top", "--bus", bus], stdout=theirs, env=os.environ | {"TERM": "xterm"}
    ) as live:
        screen = bytearray()
        until(lambda: screen.extend(os.read(ours, 65536)) or screen.count(b"events were lost") > 1)
        live.send_signal(signal.SIGINT)
    os.close(ours), os.close(theirs)
    assert live.returncode == 0
    assert (row["worker"], row["engine"], row["accuracy"], row["gaps"], row["losses"]) == (
        NAME,
        "vllm",
        "at_least",
        1,
        1,
    )
    assert (row["blocks"], row["batches_per_second"]) == ({"gpu": 2, "cpu": 1, "disk": 0, "remote": 0}, 0)
    assert table.splitlines()[1].split()[:7] == [
        r"[bold]w\x1b[2J",
        "vllm",
        "live",
        "at_least",
        "[1]",
        "2",
        "1",
    ]
    assert table.splitlines()[-1].startswith("[1] events were lost")


def test_the_tracker_gives_rates_and_forgets_the_silent():
    described = Description(
        engine="e", model="m", fingerprint="", state="live", accuracy="exact", block_size=1
    )
    tracker = HeartbeatTracker()

    def beat(worker, batches, now):
        tracker.add(Heartbeat(worker, 1, 1, 0, b"", described, 3.0, {"batches": batches}), now)
        return {row.worker: row.batches_per_second for row in tracker.rows(now)}

    assert beat("a", 100, 0) == {"a": None}
    assert beat("a", 150, 2) == {"a": 25}
    assert beat("a", 10, 3) == {"a": None}  # a new bridge counts from 0
    assert beat("b", 0, 7) == {"b": None}
    tracker.add(Goodbye("b", 1, 1), 7)
    assert tracker.rows(7) == []


def test_tail_prints_the_streams_messages(processes, bus_address):
    with ZmqEngine() as engine, ZmqEngine() as other:
        tables = vllm.worker(engine, replay=True), vllm.worker(other, "other")
        processes.bridge(bus_address, *tables, heartbeat=0.05).wait_for_log("w: live")
        command = "tail", "--bus", bus_address, "--worker", "w", "--count", 2
        as_text, as_json = processes.start(*command), processes.start(*command, "--json")
        for process in (as_text, as_json):
            process.wait_for_log("heartbeat")
        engine.publish(vllm.batch(vllm.stored([1, 2], A + B)))
        assert (as_text.wait(30), as_json.wait(30)) == (0, 0)
    first, update = map(json.loads, as_json.log.splitlines())
    assert (first["type"], first["description"]["model"], update["marks"]) == (
        "heartbeat",
        MODEL,
        ["gpu"] * 2,
    )
    assert set(update["hashes"]) == {f"{prefix_hash(tokens, MODEL):016x}" for tokens in (A, A + B)}
    assert "update 2 gpu" in as_text.log


def test_tail_ends_quietly_when_its_reader_does(processes, bus, engine):
    processes.bridge(bus, vllm.worker(engine)).wait_for_log("publishing")
    command = [*KVBUS, "tail", "--bus", bus, "--heartbeats"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
        assert tail.stdout.readline()
        tail.stdout.close()
        assert tail.stderr.read() == b""


def test_tail_says_when_it_knows_no_such_worker(processes, bus, engine):
    processes.bridge(bus, vllm.worker(engine, "gpu-1")).wait_for_log("gpu-1: live")
    tail = processes.start("tail", "--bus", bus, "--worker", "gpu1")
    tail.wait_for_log("no worker is named 'gpu1' yet")
    assert "gpu-1" in tail.log


async def test_a_signal_is_not_lost_when_a_message_comes_with_it(bus):
    listener = BusListener(bus, library.Access())
    taking = asyncio.create_task(listener.take())
    await asyncio.sleep(0)
    listener.receive(None, codec.encode_one(Goodbye("w", 1, 1)))
    await asyncio.sleep(0)
    cancelled = taking.cancel()
    await asyncio.wait([taking])
    await listener.connection.close()
    assert cancelled == taking.cancelled()
