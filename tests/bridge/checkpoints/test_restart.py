"""A bridge that is killed, and started again on its checkpoints."""

import stat

import pytest

import kvbus
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.waiting import caught_up, until
from kvbus.bridge.checkpoints import file_format
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, B, C, batch, removed, stored, worker


def tokens(index, prompt, name="w"):
    return index.match(prompt + END, model=MODEL).get(name, 0)


class TestCheckpoints:
    @pytest.fixture
    def killed(self, processes, tmp_path):
        """A bridge that has saved A-B and been killed. The engine keeps two batches for replay."""
        bus, folder = free_endpoint(), tmp_path / "state"
        with ZmqEngine(keep=2) as engine, kvbus.connect(bus) as index:

            def start(**settings):
                return processes.bridge(bus, worker(engine, replay=True), checkpoint=str(folder), **settings)

            bridge, self.bus = start(), bus
            engine.wait_for_subscriber()
            caught_up(index, "w", 0)
            for payload in (batch(stored([1, 2], A + B)), batch(stored([2], B, parent=1)), batch(), batch()):
                engine.publish(payload)
            caught_up(index, "w", 4)
            (self.path,) = until(lambda: [p for p in folder.glob("*.checkpoint") if saved_up_to(p) == 3])
            bridge.kill()
            until(lambda: not index.workers())
            yield engine, index, start

    def test_it_resumes_and_is_exact_if_replay_proves_the_same_life(self, killed):
        engine, index, start = killed
        assert stat.S_IMODE(self.path.stat().st_mode) == 0o600
        engine.publish(batch(removed(2), stored([3], C, parent=2)))
        start()
        assert caught_up(index, "w", 1).accuracy == "exact"
        assert tokens(index, A + B + C) == 48

    def test_a_reset_outlives_the_bridge(self, killed):
        engine, index, start = killed
        bridge = start()
        until(lambda: tokens(index, A + B) == 32)
        assert run_kvbus("reset", "w", "--bus", self.bus).returncode == 0
        bridge.kill()
        until(lambda: not index.workers())
        engine.publish(batch())
        start()
        assert (caught_up(index, "w", 1).accuracy, tokens(index, A + B)) == ("exact", 0)

    def test_without_proof_it_keeps_only_the_names(self, killed):
        engine, index, start = killed
        for payload in (batch(removed(2), removed(2)), batch(), batch(stored([3], C, parent=1))):
            engine.publish(payload)
        start()
        assert caught_up(index, "w", 2).accuracy == "at_least"
        assert (tokens(index, A + B), tokens(index, A + C)) == (16, 32)

    @pytest.mark.parametrize(
        ("spoil", "env", "words"),
        [
            (lambda data: data[:-9], {}, "is damaged"),
            (lambda data: b"{}", {}, "is not a kvbus checkpoint"),
            (lambda data: data[:16] + b"\x09" + data[17:], {}, "has format version 9"),
            (lambda data: data, {"KVBUS_SECRET": "new"}, "was made for another secret"),
        ],
    )
    def test_a_damaged_or_foreign_one_is_set_aside(self, killed, spoil, env, words):
        _, index, start = killed
        self.path.write_bytes(spoilt := spoil(self.path.read_bytes()))
        start(env=env).wait_for_log(words)
        assert until(lambda: index.workers().get("w")).counters.get("held", 0) == 0
        assert self.path.with_suffix(".unusable").read_bytes() == spoilt


def saved_up_to(path):
    last = file_format.decode(path.read_bytes()).ranks[0].last
    return last and last[0]
