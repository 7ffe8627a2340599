"""A bridge that is killed, and started again on its checkpoints."""

import stat
from functools import partial

import pytest

from harness.processes import kvbus as run_kvbus
from harness.waiting import caught_up, until
from kvbus.bridge.checkpoints import file_format
from support.engines import ZmqEngine
from support.vllm import A, B, C, batch, cached, removed, stored, worker


def saved_up_to(path):
    last = file_format.decode(path.read_bytes()).ranks[0].last
    return last and last[0]


@pytest.fixture
def engine():
    """It keeps two batches for replay."""
    with ZmqEngine(keep=2) as running:
        yield running


@pytest.fixture
def start(processes, bus, engine, tmp_path):
    return partial(processes.bridge, bus, worker(engine, replay=True), checkpoint=str(tmp_path / "state"))


@pytest.fixture(autouse=True)
def checkpoint(engine, index, start, tmp_path):
    """The file of a bridge that has saved A-B and been killed."""
    bridge = start()
    engine.wait_for_subscriber()
    caught_up(index, "w", 0)
    for payload in (batch(stored([1, 2], A + B)), batch(stored([2], B, parent=1)), batch(), batch()):
        engine.publish(payload)
    caught_up(index, "w", 4)
    (path,) = until(lambda: [p for p in tmp_path.glob("state/*.checkpoint") if saved_up_to(p) == 3])
    bridge.kill()
    until(lambda: not index.workers())
    return path


def test_it_resumes_and_is_exact_if_replay_proves_the_same_life(checkpoint, engine, index, start):
    assert stat.S_IMODE(checkpoint.stat().st_mode) == 0o600
    engine.publish(batch(removed(2), stored([3], C, parent=2)))
    start()
    assert caught_up(index, "w", 1).accuracy == "exact"
    assert cached(index, A + B + C) == 48


def test_a_reset_outlives_the_bridge(engine, index, start, bus):
    bridge = start()
    until(lambda: cached(index, A + B) == 32)
    assert run_kvbus("reset", "w", "--bus", bus).returncode == 0
    bridge.kill()
    until(lambda: not index.workers())
    engine.publish(batch())
    start()
    assert (caught_up(index, "w", 1).accuracy, cached(index, A + B)) == ("exact", 0)


def test_without_proof_it_keeps_only_the_names(engine, index, start):
    for payload in (batch(removed(2), removed(2)), batch(), batch(stored([3], C, parent=1))):
        engine.publish(payload)
    start()
    assert caught_up(index, "w", 2).accuracy == "at_least"
    assert (cached(index, A + B), cached(index, A + C)) == (16, 32)


@pytest.mark.parametrize(
    ("spoil", "env", "words"),
    [
        (lambda data: data[:-9], {}, "is damaged"),
        (lambda data: b"{}", {}, "is not a kvbus checkpoint"),
        (lambda data: data[:16] + b"\x09" + data[17:], {}, "has format version 9"),
        (lambda data: data, {"KVBUS_SECRET": "new"}, "was made for another secret"),
    ],
)
def test_a_damaged_or_foreign_one_is_set_aside(checkpoint, index, start, spoil, env, words):
    checkpoint.write_bytes(spoilt := spoil(checkpoint.read_bytes()))
    start(env=env).wait_for_log(words)
    assert until(lambda: index.workers().get("w")).counters.get("held", 0) == 0
    assert checkpoint.with_suffix(".unusable").read_bytes() == spoilt
