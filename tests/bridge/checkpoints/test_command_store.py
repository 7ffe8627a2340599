"""A drain or a reset outlives the bridge and its checkpoint, and a reset ends with the engine's life."""

import asyncio
import shutil

import pytest

import kvbus
from harness.waiting import until
from kvbus import Access
from kvbus.bridge.checkpoints.command_store import CommandStore, state_folder
from kvbus.bridge.checkpoints.feed_store import FeedStore
from kvbus.bridge.checkpoints.store import CheckpointStore
from kvbus.bridge.commands import Commands
from kvbus.bus.interfaces import Requester
from kvbus.consumer.control import drain, reset
from kvbus.stream.messages import Drain, Reset
from kvbus.tools.pipeline import Pipeline
from support.engines import ZmqEngine
from support.rig import MODEL, feed_for
from support.vllm import END, A, B, batch, cached, stored, worker

BUS = "nats://a:4222,nats://b:4222"


class Bridge:
    """A new process on this bus, whose worker has replayed `history`. Leaving a `with` block stops it."""

    def __init__(self, history=(), name="w", bus=BUS, checkpoint=None):
        self.history, self.asked, self.pipeline = history, [], Pipeline()
        self.feed = feed_for(self.pipeline.publisher, "vllm", name, request_replay=self.asked.append)
        self.store = FeedStore(CommandStore(state_folder(bus)), checkpoint and CheckpointStore(checkpoint))
        self.store.adopt(self.feed)
        self.feed.on_connection(True, 0.0)
        self.replay()
        self.worker = self.feed.workers[0]

    def replay(self):
        while self.asked:
            for number, payload in [*list(enumerate(self.history))[self.asked.pop() :], (0, b"")]:
                self.feed.on_replay_frames([b"", number.to_bytes(8), payload], 0.0)

    def reset(self):
        self.obey(Reset("w", 0, 0))

    def drain(self, drained=True):
        self.obey(Drain("w", 0, 0, drained))

    def obey(self, command):
        commands = Commands(self.pipeline.publisher, lambda: [self.feed], lambda feed, then: None)
        commands.obey(command, 2**20, Requester(print, is_operator=True, has_roles=False, is_stranger=False))
        self.replay()

    def save(self):
        """What went wrong, if anything."""

        async def saved():
            self.store.save_now(self.feed, (problems := asyncio.Queue()).put_nowait)
            return await problems.get()

        return asyncio.run(saved())

    @property
    def state(self):
        self.pipeline.settle()
        view = self.pipeline.view
        return view.match(A + END, MODEL).get("w", 0), view.workers()["w"].accuracy

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.release(self.feed, keep=True)
        self.store.close()


def new_life(batches=2):
    return [batch(stored([1], A)), *(batch() for _ in range(batches - 1))]


def test_both_outlive_a_bridge_that_is_killed(processes, bus, state_home):
    with ZmqEngine(history=[batch(stored([1], A))]) as engine, kvbus.connect(bus) as index:
        first = processes.bridge(bus, worker(engine, replay=True))
        until(lambda: cached(index, A))
        assert not state_home.exists()
        outcomes = asyncio.run(drain(bus, Access(), "w", drained=True))
        outcomes += asyncio.run(reset(bus, Access(), "w", None))
        assert [(each.error, each.warning) for each in outcomes] == [("", "")] * 2
        first.stop()
        engine.publish(batch(stored([2], B)))
        processes.bridge(bus, worker(engine, replay=True))
        until(lambda: cached(index, B))
        status = index.workers()["w"]
        assert (cached(index, A), status.drained, status.accuracy) == (0, True, "exact")


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_a_later_life_of_the_engine_is_not_reset(batches):
    with Bridge(history := new_life()) as bridge:
        bridge.reset()
    with Bridge(history) as bridge:
        assert bridge.state == (0, "exact")
    with Bridge(new_life(batches)) as bridge:
        assert bridge.state == (16, "exact")


def test_each_bus_and_each_bridge_on_it_keeps_its_own(state_home):
    with Bridge() as one, Bridge(name="../v") as another:
        one.worker.drained = another.worker.drained = True
    with (
        Bridge(bus="nats://c:4222") as elsewhere,
        Bridge(bus="nats://me:hunter2@B:4222,nats://a:4222") as same,
    ):
        assert (elsewhere.worker.drained, same.worker.drained) == (False, True)
        same.worker.drained = False
    with Bridge() as one, Bridge(name="../v") as another:
        assert (one.worker.drained, another.worker.drained) == (False, True)
    assert len(list(state_home.glob("kvbus/*/*"))) == 1


def test_one_rank_of_a_shared_source_stays_drained():
    with Bridge() as bridge:
        for rank in (0, 1):
            bridge.feed.on_message(0, batch(rank=rank), 0.0)
        bridge.pipeline.publisher.workers["w/1"].drained = True
    with Bridge() as bridge:
        bridge.feed.on_message(1, batch(rank=0), 0.0)
        assert {each.identity.name: each.drained for each in bridge.feed.workers} == {
            "w/0": False,
            "w/1": True,
        }


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\x00", b'{"drained_ranks": [-1], "resets": {}}'])
def test_a_damaged_file_does_not_bring_cleared_blocks_back(state_home, caplog, content):
    with Bridge(history := new_life()) as bridge:
        bridge.reset()
    [path] = state_home.glob("kvbus/*/*")
    path.write_bytes(content)
    for _ in range(2):
        with Bridge(history) as bridge:
            assert bridge.state == (0, "at_least")
    assert "drain it again" in caplog.text
    assert path.with_suffix(".unusable").read_bytes() == content


def test_a_folder_that_cannot_be_written_fails_only_what_must_be_kept(state_home):
    state_home.write_text("a file is in the way")
    with Bridge(new_life()) as bridge:
        assert (bridge.state, bridge.save()) == ((16, "exact"), "")
        bridge.worker.drained = True
        assert "set XDG_STATE_HOME" in bridge.save()
        state_home.unlink()
        assert bridge.save() == ""


def test_the_folder_is_in_the_home_unless_there_is_none(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert state_folder(BUS).parent == tmp_path / ".local/state/kvbus"
    monkeypatch.setenv("HOME", "nowhere")
    with Bridge() as bridge:
        bridge.worker.drained = True
        assert "has no home" in bridge.save()


@pytest.mark.parametrize("change", ["interface", "new checkpoint", "damaged checkpoint", "lost home"])
def test_both_outlive_a_change_of_the_setup(tmp_path, state_home, change):
    folder = None if change in ("interface", "new checkpoint") else tmp_path / "first"
    with Bridge(history := new_life(), bus="tcp://10.0.0.1:7600", checkpoint=folder) as bridge:
        bridge.reset()
        bridge.drain()
    if change == "new checkpoint":
        folder = tmp_path / "second"
    elif change == "damaged checkpoint":
        next(folder.iterdir()).write_bytes(b"damaged")
    elif change == "lost home":
        shutil.rmtree(state_home)
    with Bridge(history, bus="tcp://0.0.0.0:7600", checkpoint=folder) as bridge:
        assert (bridge.state, bridge.worker.drained) == ((0, "exact"), True)


def test_an_older_checkpoint_undoes_neither_an_undo_nor_a_reset(tmp_path):
    with Bridge(history := new_life(), checkpoint=tmp_path / "state") as bridge:
        bridge.drain()
    with Bridge(history) as bridge:
        bridge.drain(False)
    with Bridge(history, checkpoint=tmp_path / "state") as bridge:
        assert (bridge.state, bridge.worker.drained) == ((16, "exact"), False)
    with Bridge(history) as bridge:
        bridge.reset()
    with Bridge(history, checkpoint=tmp_path / "state") as bridge:
        assert (bridge.state, bridge.worker.drained) == ((0, "exact"), False)


def test_a_newer_checkpoint_overrules_what_an_earlier_home_has(tmp_path):
    for bus, drained in ((BUS, True), ("nats://elsewhere:4222", False)):
        with Bridge(new_life(), bus=bus, checkpoint=tmp_path / "state") as bridge:
            bridge.drain(drained)
    for folder in (tmp_path / "state", None):
        with Bridge(new_life(), checkpoint=folder) as bridge:
            assert not bridge.worker.drained
