"""Snapshots, gaps and silence, with the test as the bus and the clock."""

from random import Random

import pytest

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.plugin.registry import installed
from kvbus.stream import codec
from support.rig import MODEL
from support.vllm import batch, removed, stored

LARGEST = 90  # ten entries in a page
PROMPT = list(range(101))


class Wire:
    name = "the bridge"

    def __init__(self, seed=0, **options):
        self.now, self.sent, self.asked, self.sequence = 0.0, [], [], 0
        self.follower = Follower(canonical_hash(), lambda: self.now, Random(seed), **options)
        self.publisher = Publisher(
            canonical_hash(),
            first_epoch=1,
            heartbeat=1,
            clock=lambda: self.now,
            send=lambda _, payload: self.sent.append(payload),
        )
        engine = installed().engine("vllm")
        self.feed = Feed(self.publisher, Profile("w", engine, engine.options(), MODEL), RankIdentity("w"))

    def ask(self, request):
        self.asked.append(request)

    def engine_sends(self, event, lose=False):
        self.feed.on_message(self.sequence, batch(event), self.now)
        self.sequence += 1
        self.publisher.flush(LARGEST)
        self.deliver(lose)

    def send_heartbeats(self):
        self.publisher.send_heartbeats(LARGEST)
        self.deliver()

    def deliver(self, lose=False):
        sent, self.sent = self.sent, []
        for payload in () if lose else sent:
            self.follower.receive(self, payload)

    def answer(self, pages=1000):
        self.now += 0.2  # past the first back-off
        self.follower.tick()
        while self.asked and pages:
            pages -= 1
            self.sent += self.publisher.answer(self.asked.pop(0), LARGEST)
            self.deliver()

    @property
    def match(self):
        return View(self.follower).match(PROMPT, MODEL).get("w", 0)


@pytest.fixture
def wire():
    wire = Wire()
    wire.engine_sends(stored(list(range(1, 101)), PROMPT[:100], block_size=1))
    assert (wire.match, wire.asked) == (100, [])
    return wire


def test_a_gap_hides_the_worker_until_a_snapshot_and_the_updates_since_are_in(wire):
    wire.engine_sends(removed(100), lose=True)
    wire.engine_sends(removed(99))
    wire.answer(pages=3)
    wire.engine_sends(removed(98))
    assert (wire.match, View(wire.follower).workers()["w"].state) == (0, "syncing")
    wire.answer()
    assert wire.match == 97
    wire.send_heartbeats()
    assert (wire.match, wire.asked) == (97, [])


def test_a_heartbeat_shows_a_lost_last_update(wire):
    wire.engine_sends(removed(51), lose=True)
    wire.send_heartbeats()
    assert wire.match == 0
    wire.answer()
    assert wire.match == 50


def test_a_wrong_digest_is_mended(wire):
    wire.feed.on_message(1, batch(removed(100)), 0)
    wire.publisher.flush(LARGEST)
    (update,) = codec.decode(wire.sent.pop())
    update.hashes = bytes(8)
    wire.follower.receive(wire, codec.encode_one(update))
    wire.send_heartbeats()
    wire.answer()
    assert wire.match == 99


def test_a_gap_during_a_snapshot_starts_it_again(wire):
    wire.engine_sends(removed(100), lose=True)
    wire.send_heartbeats()
    wire.answer(pages=3)
    wire.engine_sends(removed(99), lose=True)
    wire.engine_sends(removed(98))
    wire.answer()
    assert wire.match == 0
    wire.now += 1
    wire.answer()
    assert wire.match == 97


def test_a_silent_worker_is_dropped(wire):
    for wire.now in (1, 2, 2.9):
        wire.follower.tick()
        assert wire.match == 100
    wire.now += 0.2
    wire.follower.tick()
    assert View(wire.follower).workers() == {}


def test_after_its_own_stall_a_consumer_trusts_nothing_until_it_has_a_snapshot(wire):
    wire.follower.tick()
    wire.engine_sends(removed(100), lose=True)
    wire.now += 10
    assert wire.follower.stalled
    wire.follower.tick()
    assert wire.match == 0
    wire.answer()
    assert wire.match == 99


def test_consumers_that_see_one_gap_ask_at_different_times_and_ever_less_often():
    first_asks = set()
    for seed in range(20):
        wire, asks = Wire(seed), []
        wire.engine_sends(stored([1, 2], PROMPT[:2], block_size=1))
        wire.engine_sends(removed(2), lose=True)
        for step in range(2000):
            wire.now = step / 100
            if step % 100 == 0:
                wire.send_heartbeats()
            wire.follower.tick()
            asks += [step] * len(wire.asked)
            wire.asked.clear()
        first_asks.add(asks[0])
        assert 4 <= len(asks) <= 7
    assert len(first_asks) > 5


def test_kind_16_past_its_memory_cap_a_consumer_sheds_a_whole_worker_until_there_is_room(caplog):
    wire = Wire(max_memory=5000)
    wire.engine_sends(stored(list(range(1, 101)), PROMPT[:100], block_size=1))
    assert wire.match == 100
    extra = list(range(1000, 2000))
    wire.engine_sends(stored(extra, extra, block_size=1))
    wire.send_heartbeats()
    wire.answer()
    assert (wire.match, View(wire.follower).workers()["w"].state) == (0, "shed")
    assert caplog.text.count("max_memory") == 1
    wire.engine_sends(removed(100, *extra))
    wire.send_heartbeats()
    wire.answer()
    assert wire.match == 99
