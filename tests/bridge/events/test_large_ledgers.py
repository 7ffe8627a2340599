"""Every pass over a large ledger is handed to another thread, and the worker stays right meanwhile."""

from concurrent.futures import Future
from random import Random

import pytest

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.commands import Commands
from kvbus.bridge.events import worker
from kvbus.bridge.events.ledger_queue import Threads
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.responder import BridgeResponder
from kvbus.bus.interfaces import Requester
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.stream import codec
from kvbus.stream.messages import Reset
from support.rig import MODEL, feed_for, save_nothing
from support.vllm import CLEARED, batch, removed, stored

PROMPT = list(range(1001))
LARGEST = 1 << 20


class Untouchable:
    def __getattr__(self, name):
        raise AssertionError(f"the ledger's {name} was used while another thread had it")


class Bridge:
    """A worker of 1,000 blocks, which counts as large. Work for other threads waits until `finish`."""

    name, relayed = "the bridge", False

    def __init__(self):
        self.jobs, self.sent, self.sequence = [], [], 0
        self.now = 0.0
        self.follower = Follower(canonical_hash(), lambda: self.now, Random(0))
        self.publisher = Publisher(
            canonical_hash(),
            first_epoch=1,
            heartbeat=1,
            clock=lambda: self.now,
            send=lambda _, payload: self.sent.append(payload),
            threads=Threads(self.submit, lambda step: step(), fewest_blocks=500),
        )
        self.feed = feed_for(self.publisher, "vllm")
        self.send(stored(list(range(1, 1001)), PROMPT[:1000], block_size=1))
        self.finish()
        assert self.match == 1000

    def submit(self, work):
        self.jobs.append((work, future := Future()))
        return future

    def finish(self):
        while self.jobs:
            work, future = self.jobs.pop(0)
            future.set_result(work())

    def send(self, *events):
        self.last_payload = batch(*events)
        self.feed.on_message(self.sequence, self.last_payload, 0)
        self.sequence += 1

    def ask(self, request):
        responder = BridgeResponder(
            self.publisher, Commands(self.publisher, lambda: [self.feed], save_nothing)
        )
        responder.answer(request, LARGEST, Requester(self.sent.append))

    @property
    def match(self):
        (owner,) = self.feed.workers
        ledger, owner._ledger = owner._ledger, Untouchable() if self.jobs else owner._ledger
        self.publisher.send_heartbeats(LARGEST)
        owner._ledger = ledger
        while self.sent:
            self.follower.receive(self, self.sent.pop(0))
        return View(self.follower).match(PROMPT, MODEL).get("w", 0)


@pytest.fixture
def bridge():
    return Bridge()


def gap(bridge):
    bridge.sequence += 1
    bridge.send()


def restart(bridge):
    bridge.sequence = 0
    bridge.send()


def clear(bridge):
    bridge.send(CLEARED)


def reset(bridge):
    bridge.ask(codec.encode_one(Reset("w", 0, 0)))


@pytest.mark.parametrize("new_epoch", [False, True])
@pytest.mark.parametrize("fault", [gap, restart, clear, reset])
def test_the_worker_is_hidden_while_its_blocks_are_dropped(bridge, fault, new_epoch, monkeypatch):
    if new_epoch:
        monkeypatch.setattr(worker, "_MOST_CHANGES", 900)
    fault(bridge)
    bridge.send(stored([5000, 5001], PROMPT[:2], block_size=1))
    assert (len(bridge.jobs), bridge.feed.paused, bridge.match) == (1, True, 0)
    bridge.finish()
    assert (bridge.feed.paused, bridge.match) == (False, 2)


def test_the_reset_of_an_adapter_is_handed_over_too(bridge):
    bridge.ask(codec.encode_one(Reset("w", 0, 0, "sql")))
    assert (len(bridge.jobs), bridge.match) == (1, 0)
    bridge.finish()
    assert bridge.match == 1000


def test_a_checkpoint_is_of_the_moment_it_was_asked_for_and_hides_nothing(bridge):
    saved = []
    feed_state.save(bridge.feed, saved.append)
    bridge.send(removed(1000))
    assert (saved, bridge.match) == ([], 1000)
    bridge.finish()
    assert bridge.match == 999
    (rank,) = file_format.decode(b"".join(file_format.encode(*saved))).ranks
    (owner,) = bridge.feed.workers
    owner._ledger = type(owner._ledger)(canonical_hash(), MODEL)
    owner._ledger.restore(rank.ledger, with_caveats=True)
    assert (rank.last[0], owner._ledger.native.held) == (0, 1000)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_checkpoint_is_read_and_loaded_while_the_feed_pauses(bridge, is_damaged):
    saved, results, asked = [], [], []
    feed_state.save(bridge.feed, saved.append)
    bridge.finish()
    ledger = saved[0].ranks[0].ledger
    ledger.native = ledger.native[: -1 if is_damaged else None]
    bridge.feed.close()
    bridge.feed = feed_for(bridge.publisher, "vllm", request_replay=asked.append)
    feed_state.resume_from(
        bridge.feed, lambda: file_format.decode(b"".join(file_format.encode(*saved))), 1 << 20, results.append
    )
    bridge.feed.on_connection(True, 0)
    assert (bridge.feed.paused, bridge.match, results) == (True, 0, [])
    bridge.finish()
    assert [type(result) for result in results] == [ValueError if is_damaged else type(None)]
    assert (bridge.feed.workers[0].ledger.native.held, bridge.match) == (0 if is_damaged else 1000, 0)
    if not is_damaged:
        for payload in (bridge.last_payload, b""):
            bridge.feed.on_replay_frames([b"", bytes(8), payload], 0)
        bridge.now += 1  # so that the consumer asks for its snapshot again
        assert bridge.match == 0
        bridge.finish()
        assert bridge.match == 1000


def test_a_snapshot_is_sent_when_it_is_ready(bridge):
    bridge.follower.gone(bridge)
    assert (bridge.match, len(bridge.jobs)) == (0, 1)
    bridge.send(removed(1000))
    bridge.finish()
    assert bridge.match == 999


def test_forgetting_blocks_to_stay_within_a_limit_is_handed_over(bridge):
    bridge.feed.workers[0].ledger.limit(800)
    bridge.send()
    assert (len(bridge.jobs), bridge.match) == (1, 1000)
    bridge.finish()
    assert bridge.match == 700


def test_the_ledger_and_its_translator_are_not_given_out_while_another_thread_has_them(bridge):
    (owner,) = bridge.feed.workers
    clear(bridge)
    assert owner.idle_ledger is None
    for name in ("ledger", "translator"):
        with pytest.raises(RuntimeError, match="another thread"):
            getattr(owner, name)
    bridge.finish()
    assert owner.idle_ledger is owner.ledger
