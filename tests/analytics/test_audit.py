"""The audit's logic, behind a real follower that is given the stream's payloads."""

import struct
from random import Random

import pytest
from msgspec.structs import replace

from kvbus.analytics.audit.auditor import Auditor
from kvbus.base.hashing import canonical_hash
from kvbus.consumer.follower import Follower
from kvbus.stream import codec
from kvbus.stream.messages import Description, Goodbye, Heartbeat, Snapshot, Update

BLOCK = 16
REMOVED, GPU, CPU, REMOTE, LEADS_ON = 0, 1, 2, 4, 5
CANONICAL = canonical_hash(b"")
LIVE = Description(
    engine="e", model="m", fingerprint=CANONICAL.fingerprint, state="live", accuracy="exact", block_size=BLOCK
)


class Bus:
    """Publishes as a bridge would, to one audit. It is also the follower's peer."""

    name = "bridge"
    relayed = False

    def __init__(self, **options):
        self.now = 0.0
        self.auditor = Auditor(lambda: self.now, **options)
        self.follower = Follower(CANONICAL, lambda: self.now, Random(1))
        self.follower.watcher = self.auditor

    def ask(self, payload):
        pass

    def send(self, message):
        self.follower.receive(self, codec.encode_one(message))

    def worker(self, name, **described):
        return Worker(self, name, replace(LIVE, **described))

    def tokens(self):
        """The figures that are not 0, in blocks."""
        found = self.auditor.findings()
        figures = {"computed": found.computed_tokens} | found.computed_again | found.set_aside
        return {name: tokens // BLOCK for name, tokens in figures.items() if tokens}


class Worker:
    def __init__(self, bus, name, description):
        self.bus, self.name, self.description = bus, name, description
        self.entries = {}
        self.sequence = 0
        self.beat()

    def set(self, blocks, mark=GPU, is_heard=True):
        changes = dict.fromkeys(blocks, mark)
        self.entries |= changes
        self.sequence += 1
        if is_heard:
            self.bus.send(Update(self.name, 1, self.sequence, *packed(changes)))

    def beat(self, **counters):
        self.bus.send(
            Heartbeat(self.name, 1, self.sequence, *self._checks(), self.description, 3600, counters)
        )

    def snapshot(self):
        self.bus.send(
            Snapshot(self.name, 1, self.sequence, *self._checks(), self.description, 0, *packed(self._held()))
        )

    def _held(self):
        return {block: mark for block, mark in self.entries.items() if mark}

    def _checks(self):
        digest = sum(block * (2 * mark + 1) for block, mark in self._held().items()) % 2**64
        return len(self._held()), digest.to_bytes(8, "little")


def packed(entries):
    return struct.pack(f"<{len(entries)}Q", *entries), bytes(entries.values())


def prompt(seed, blocks=10):
    random = Random(seed)
    return [random.getrandbits(64) for _ in range(blocks)]


A, B = prompt("a"), prompt("b")


@pytest.fixture
def bus():
    return Bus()


def test_only_the_prefix_that_another_worker_holds_is_waste(bus):
    first, second = bus.worker("1"), bus.worker("2")
    first.set(A)
    second.set(A[:6] + B[:3])
    assert bus.tokens() == {"computed": 19, "elsewhere": 6}
    assert bus.auditor.findings().workers["2"].computed_again["elsewhere"] == 6 * BLOCK


def test_an_eviction_counts_only_while_it_is_recent_and_nobody_holds_the_block(bus):
    first, second = bus.worker("1"), bus.worker("2")
    first.set(A + B)
    first.set(A + B, REMOVED)
    first.beat()
    second.set(A)
    first.set(A[:3])
    assert bus.tokens() == {"computed": 33, "evicted": 10, "elsewhere": 3}
    bus.now += 601
    first.set(B)
    assert bus.tokens() == {"computed": 43, "evicted": 10, "elsewhere": 3}


def test_a_snapshot_is_set_aside_but_its_blocks_are_known(bus):
    first, second = bus.worker("1"), bus.worker("2")
    second.set(A[:4])
    first.set(A, is_heard=False)
    first.beat()
    first.snapshot()
    second.set(A[4:])
    assert bus.tokens() == {"computed": 10, "elsewhere": 6, "snapshots": 10}


def test_an_update_that_comes_twice_counts_once(bus):
    worker = bus.worker("1")
    worker.set(A)
    worker.set(A, REMOVED)
    bus.send(Update("1", 1, 1, *packed(dict.fromkeys(A, GPU))))
    assert bus.tokens() == {"computed": 10}


def test_blocks_from_other_tiers_are_set_aside(bus):
    first, second = bus.worker("1"), bus.worker("2")
    first.set(A + B)
    second.set(A)
    first.set(A, CPU)
    first.set(A)
    first.set(B, REMOTE)
    second.set(B)
    assert bus.tokens() == {"computed": 30, "elsewhere": 10, "other_tiers": 20}


@pytest.mark.parametrize("role", ["decode", "aggregated"])
def test_a_hand_off_is_set_aside_and_a_second_prefill_is_not(bus, role):
    first, second = bus.worker("1", role="prefill"), bus.worker("2", role="prefill")
    receiver = bus.worker("3", role=role)
    first.set(A)
    receiver.set(A)
    second.set(A[:4])
    assert bus.tokens() == {"computed": 14, "elsewhere": 4, "handed_over": 10}


@pytest.mark.parametrize(
    ("counter", "verdict"),
    [("clears", {"computed": 20, "lost": 10}), ("losses", {"computed": 10, "snapshots": 10})],
)
def test_a_clear_and_a_loss_of_events_are_no_evictions(bus, counter, verdict):
    worker = bus.worker("1")
    worker.set(A)
    worker.set(A, REMOVED)
    worker.beat(**{counter: 1})
    worker.set(A)
    assert bus.tokens() == verdict


@pytest.mark.parametrize("clears_at_first", [0, 1])
def test_a_loss_that_turns_out_to_be_a_restart_has_lost_the_blocks(bus, clears_at_first):
    worker = bus.worker("1")
    worker.set(A)
    worker.set(A, REMOVED)
    worker.beat(losses=1, clears=clears_at_first)
    worker.beat(losses=1, clears=1)
    worker.set(A)
    assert bus.tokens() == {"computed": 20, "lost": 10}


def test_a_worker_that_has_left_holds_nothing(bus):
    first, second = bus.worker("1"), bus.worker("2")
    first.set(A)
    bus.send(Goodbye("1", 1, 1))
    second.set(A)
    assert bus.tokens() == {"computed": 20, "lost": 10}


def test_another_worker_helps_only_as_far_as_it_can_resume(bus):
    first, second = bus.worker("1"), bus.worker("2")
    first.set(A, LEADS_ON)
    first.set([A[3], A[9]])
    second.set(A[:8] + B[:2])
    assert bus.tokens() == {"computed": 20, "elsewhere": 4}


def test_workers_with_other_block_sizes_are_compared_in_tokens(bus):
    large, small = bus.worker("1", block_size=4 * BLOCK), bus.worker("2")
    large.set([A[3], A[7]])
    small.set(A)
    assert bus.tokens() == {"computed": 18, "elsewhere": 8}


def test_a_sample_bounds_the_memory_and_keeps_the_figures():
    bus = Bus(most_blocks=16_000)
    workers = [bus.worker(name) for name in "123"]
    random = Random(1)
    held_elsewhere = 0
    for number in range(500):
        blocks = prompt(number, 100)
        copies = random.sample(workers, random.randint(1, 3))
        held_elsewhere += 100 * (len(copies) - 1)
        for worker in copies:
            worker.set(blocks)
        assert len(bus.auditor.blocks) <= 16_000
    assert bus.tokens()["elsewhere"] == pytest.approx(held_elsewhere, rel=0.05)
    assert "sampled" in bus.auditor.findings().notes[0]
