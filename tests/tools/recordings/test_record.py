"""`kvbus record`."""

import json

import pytest

from harness.ports import free_endpoint
from harness.processes import kvbus
from harness.waiting import until
from kvbus.tools.recordings.format import RecordedMessage, Recording
from support import trtllm, vllm
from support.doctoring import StandIn, config
from support.engines import ZmqEngine
from support.rig import MODEL

A = vllm.A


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
        cached = engine.serve(prompt)
    assert "will hold prompt tokens" in recorder.log
    assert path.stat().st_mode & 0o077 == 0
    assert [int.from_bytes(message.frames[1]) for message in Recording.open(path)] == [0, 1]
    unprobed = kvbus("verify", path)
    assert (unprobed.returncode, "nothing was compared" in unprobed.stderr) == (2, True)
    with path.open("a") as file:
        file.write(probe_line(prompt))
    report = json.loads(kvbus("verify", path, "--json").stdout)
    assert (report["answers"], report["accuracy"]) == ([cached], "exact")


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
    assert list(Recording.open(path)) == [RecordedMessage([b"not", b"decodable"])]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "choose with --worker from: a, b"),
        (["--worker", "a", "--rank", 3], "has no rank 3"),
        (["--worker", "a"], "File exists"),
    ],
)
def test_record_refuses_bad_arguments_with_the_cause(tmp_path, arguments, words):
    path = tmp_path / "kept"
    path.write_text("mine")
    tables = [{"name": name, "engine": "vllm", "model": MODEL, "events": free_endpoint()} for name in "ab"]
    done = kvbus("record", *config(tmp_path, *tables), "--output", path, *arguments)
    assert (done.returncode, words in done.stderr, path.read_text()) == (2, True, "mine")
