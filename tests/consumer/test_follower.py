"""Snapshots, gaps and silence, with the test as the bus and the clock."""

from random import Random
from unittest.mock import Mock

import pytest

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.events.publisher import Publisher
from kvbus.consumer.follower import Follower
from kvbus.consumer.replica import Replica
from kvbus.consumer.view import View
from kvbus.stream import codec
from kvbus.stream.messages import Fetch
from support.rig import MODEL, answers_to, feed_for
from support.vllm import batch, removed, stored

LARGEST = 90  # ten entries in a page
PROMPT = list(range(101))


class Wire:
    name, relayed = "the bridge", False

    def __init__(self, seed=0, **options):
        self.now, self.sent, self.asked, self.sequence = 0.0, [], [], 0
        self.bridge_offset = 1000.0
        self.follower = Follower(canonical_hash(), lambda: self.now, Random(seed), **options)
        self.publisher = Publisher(
            canonical_hash(),
            first_epoch=1,
            heartbeat=1,
            clock=lambda: self.now + self.bridge_offset,
            send=lambda _, payload: self.sent.append(payload),
        )
        self.feed = feed_for(self.publisher, "vllm")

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
            self.sent += answers_to(self.asked.pop(0), self.publisher, self.feed, LARGEST)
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


def test_past_its_memory_cap_a_consumer_sheds_a_whole_worker_until_there_is_room(caplog):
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


def test_a_stray_page_shows_a_gap(wire):
    wire.engine_sends(removed(100), lose=True)
    wire.sent += answers_to(codec.encode_one(Fetch("w", 1, 0, 0)), wire.publisher, wire.feed, LARGEST)
    wire.deliver()
    assert wire.match == 0


def test_a_stalled_consumer_says_that_its_workers_are_syncing(wire):
    wire.follower.tick()
    wire.now += 10
    view = View(wire.follower)
    assert view.workers()["w"].state == "syncing"
    view._resolve_model = lambda model: ("",)  # as an `Index` does
    assert view.explain(PROMPT, MODEL)["w"].reason.startswith("it is syncing")


def test_unknown_models_do_not_use_up_other_warnings_or_later_ones(caplog):
    wire = Wire(max_memory=1)
    view = View(wire.follower)
    for number in range(5000):
        view.match(PROMPT, f"typo-{number}")
    wire.engine_sends(stored([1], [1], block_size=1))
    assert "max_memory" in caplog.text
    assert len(caplog.records) < 30
    wire.now += 61
    view.match(PROMPT, "typo-4999")
    assert "typo-4999" in caplog.text


def test_a_payload_that_cannot_be_applied_drops_its_bridges_workers(wire, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Replica, "update", Mock(side_effect=MemoryError))
        wire.engine_sends(removed(100))
    assert wire.match == 0
    wire.send_heartbeats()
    wire.answer()
    assert wire.match == 99


class TestAge:
    def pass_time(self, wire, seconds, delay):
        """Each heartbeat takes `delay` seconds to arrive. Pings are answered at once."""
        for _ in range(seconds):
            wire.now += 1
            wire.bridge_offset -= delay
            wire.publisher.send_heartbeats(LARGEST)
            wire.bridge_offset += delay
            wire.deliver()
            wire.answer()

    def test_a_late_stream_hides_the_worker_until_it_catches_up(self, wire, caplog):
        for delay, match in ((2.5, 100), (3.5, 0), (2.5, 0), (1, 100)):
            self.pass_time(wire, 2, delay)
            assert wire.match == match
        assert caplog.text.count("seconds late") == 1

    @pytest.mark.parametrize("step", [-30, 30])
    def test_a_step_of_the_bridges_clock_is_not_taken_for_lag_and_hides_none(self, wire, step):
        wire.bridge_offset += step
        self.pass_time(wire, 1, 0)
        assert wire.match == 100
        self.pass_time(wire, 2, 4)
        assert wire.match == 0

    def test_the_lag_behind_the_engine_counts_too(self, wire):
        wire.feed.set_backlog(2)
        wire.feed.tick(wire.now)
        self.pass_time(wire, 1, 0)
        assert wire.match == 100
        self.pass_time(wire, 1, 1.5)
        assert wire.match == 0

    @pytest.mark.parametrize(("delay", "match"), [(0, 1), (20, 0)])
    def test_through_a_server_even_the_first_message_may_be_old(self, delay, match):
        wire = Wire()
        wire.relayed = True
        wire.bridge_offset -= delay
        wire.engine_sends(stored([1], PROMPT[:1], block_size=1))
        wire.bridge_offset += delay
        assert (wire.match, wire.follower.waiting_for()) == (0, "the bridge has not answered a ping")
        wire.answer()
        assert (wire.match, wire.follower.waiting_for()) == (match, None)


@pytest.mark.parametrize("is_gone", [True, False])
def test_a_bridge_with_no_worker_left_is_told_from_one_that_has_stopped(is_gone):
    wire = Wire()
    other = feed_for(wire.publisher, "vllm", "other")
    wire.send_heartbeats()
    for feed, emptied in ((other, set()), (wire.feed, {"the bridge"})):
        feed.close()
        wire.send_heartbeats()
        assert wire.follower.emptied_bridges == emptied
    if is_gone:
        wire.follower.gone(wire)
    else:
        feed_for(wire.publisher, "vllm")
        wire.send_heartbeats()
    assert not wire.follower.emptied_bridges
