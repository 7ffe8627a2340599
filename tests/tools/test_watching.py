"""`kvbus top`, `tail` and `record`."""

import asyncio
import json
import os
import pty
import signal
import subprocess

import pytest

import kvbus as library
from kvbus.stream import codec
from kvbus.stream.messages import Description, Goodbye, Heartbeat
from kvbus.tools.monitor.board import Board
from kvbus.tools.monitor.listening import Listening
from kvbus.tools.recordings.format import Message, Recording
from support import trtllm, vllm
from support.doctoring import StandIn, config
from support.engines import ZmqEngine
from support.models import prefix_hash
from support.ports import free_endpoint
from support.processes import KVBUS, caught_up, kvbus
from support.rig import MODEL
from support.waiting import until

A, B, C = vllm.A, vllm.B, vllm.C
NAME = "[bold]w\x1b[2J"


def test_top(processes):
    bus = free_endpoint()
    with ZmqEngine() as engine, library.connect(bus) as index:
        processes.bridge(bus, vllm.worker(engine, NAME), heartbeat=0.05)
        engine.wait_for_subscriber()
        engine.publish(vllm.batch(vllm.stored([9], C)))
        engine.publish(b"", lose=True)
        offloaded = vllm.stored([3], B), vllm.stored([3], [], block_size=0, medium="CPU"), vllm.removed(3)
        engine.publish(vllm.batch(vllm.stored([1, 2], A + B), *offloaded))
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


def test_the_board_gives_rates_and_forgets_the_silent():
    described = Description(
        engine="e", model="m", fingerprint="", state="live", accuracy="exact", block_size=1
    )
    board = Board()

    def beat(worker, batches, now):
        board.hear(Heartbeat(worker, 1, 1, 0, b"", described, 3.0, {"batches": batches}), now)
        return {row.worker: row.batches_per_second for row in board.rows(now)}

    assert beat("a", 100, 0) == {"a": None}
    assert beat("a", 150, 2) == {"a": 25}
    assert beat("a", 10, 3) == {"a": None}  # a new bridge counts from 0
    assert beat("b", 0, 7) == {"b": None}
    board.hear(Goodbye("b", 1, 1), 7)
    assert board.rows(7) == []


def test_tail(processes, bus_address):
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


def test_tail_ends_quietly_when_its_reader_does(processes):
    bus = free_endpoint()
    with ZmqEngine() as engine:
        processes.bridge(bus, vllm.worker(engine)).wait_for_log("publishing")
        command = [*KVBUS, "tail", "--bus", bus, "--heartbeats"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
            assert tail.stdout.readline()
            tail.stdout.close()
            assert tail.stderr.read() == b""


def test_tail_says_when_it_knows_no_such_worker(processes):
    bus = free_endpoint()
    with ZmqEngine() as engine:
        processes.bridge(bus, vllm.worker(engine, "gpu-1")).wait_for_log("gpu-1: live")
        tail = processes.start("tail", "--bus", bus, "--worker", "gpu1")
        tail.wait_for_log("no worker is named 'gpu1' yet")
    assert "gpu-1" in tail.log


def test_a_signal_is_not_lost_when_a_message_comes_with_it():
    async def interrupted():
        listening = Listening(free_endpoint(), library.Access())
        taking = asyncio.create_task(listening.take())
        await asyncio.sleep(0)
        listening.receive(None, codec.encode_one(Goodbye("w", 1, 1)))
        await asyncio.sleep(0)
        cancelled = taking.cancel()
        await asyncio.wait([taking])
        await listening.end.close()
        return cancelled, taking.cancelled()

    asked, happened = asyncio.run(interrupted())
    assert asked == happened


def probe_line(tokens, **scope):
    return json.dumps({"type": "probe", "tokens": tokens, "cached_tokens": 0} | scope) + "\n"


def test_record_has_the_past_and_the_present_once_each(processes, tmp_path):
    path, prompt = tmp_path / "events.jsonl", list(range(1, 14))
    with StandIn() as engine:
        engine.serve(prompt[:9])
        recorder = processes.start("record", engine.argument, "--output", path)
        engine.zmq.wait_for_subscriber()
        engine.serve(prompt)
        until(lambda: path.read_text().count("\n") == 3)
        recorder.terminate()
        assert recorder.wait(30) == 0
    assert "will hold prompt tokens" in recorder.log
    assert path.stat().st_mode & 0o077 == 0
    assert [int.from_bytes(message.frames[1]) for message in Recording.open(path)] == [0, 1]
    with path.open("a") as file:
        file.write(probe_line(prompt))
    report = json.loads(kvbus("verify", path, "--json").stdout)
    assert (report["answers"], report["accuracy"]) == ([engine.cache.cached(prompt)], "exact")


def test_record_takes_the_whole_replay_however_short_its_time(tmp_path):
    path, history = tmp_path / "events.jsonl", [vllm.batch(vllm.stored([n], A)) for n in range(300)]
    with ZmqEngine(history=history) as engine:
        tables = config(tmp_path, vllm.worker(engine, replay=True))
        assert kvbus("record", *tables, "--output", path, "--seconds", 0).returncode == 0
    assert [message.frames[-1] for message in Recording.open(path)] == history


def test_record_polls_only_when_asked_and_keeps_the_options(tmp_path):
    path = tmp_path / "events.jsonl"
    with trtllm.TrtllmServer(trtllm.V2) as engine:
        engine.send(trtllm.V2.created(), trtllm.V2.stored(trtllm.PROMPT, salt="s"))
        command = "record", *config(tmp_path, engine.worker(salts=["s"])), "--output", path, "--seconds", 0.2
        refused = kvbus(*command)
        assert (refused.returncode, "add --poll" in refused.stderr, path.exists()) == (2, True, False)
        assert "saved 1 messages" in kvbus(*command, "--poll").stderr
    with path.open("a") as file:
        file.write(probe_line([*trtllm.PROMPT, 0], salt="s"))
    assert json.loads(kvbus("verify", path, "--json").stdout)["answers"] == [32]


def test_a_recording_is_whole_when_the_engine_dies(processes, tmp_path):
    path = tmp_path / "events.jsonl.gz"
    with ZmqEngine() as engine:
        recorder = processes.start("record", *config(tmp_path, vllm.worker(engine)), "--output", path)
        engine.wait_for_subscriber()
        recorder.wait_for_log("recording rank 0")
        empty = path.stat().st_size
        engine.send([b"not", b"decodable"])
        until(lambda: path.stat().st_size > empty)
    assert (recorder.wait(30), "broke" in recorder.log) == (2, True)
    assert list(Recording.open(path)) == [Message([b"not", b"decodable"])]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "choose with --worker from: a, b"),
        (["--worker", "a", "--rank", 3], "has no rank 3"),
        (["--worker", "a"], "File exists"),
    ],
)
def test_record_refuses(tmp_path, arguments, words):
    path = tmp_path / "kept"
    path.write_text("mine")
    tables = [{"name": name, "engine": "vllm", "model": MODEL, "events": free_endpoint()} for name in "ab"]
    done = kvbus("record", *config(tmp_path, *tables), "--output", path, *arguments)
    assert (done.returncode, words in done.stderr, path.read_text()) == (2, True, "mine")
