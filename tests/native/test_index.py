"""The index against a scan of plain dicts."""

import random
import threading
from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

import kvbus
from kvbus import _native
from kvbus.hashing import canonical_hash
from support.models import FIRST, LEADS

CANONICAL = canonical_hash()
STATE = CANONICAL.first_state("m", None, None)


def apply(index, slot, changes):
    index.apply(slot, array("Q", changes).tobytes(), bytes(changes.values()))


class Worker:
    def __init__(self, index, name, rng):
        self.name, self.slot, self.entries, self.shown = name, index.open(name, 0), {}, False
        self.size, self.lookahead = rng.choice([1, 3, 16]), rng.choice([0, 0, 1, 2])
        self.reserve = self.lookahead + rng.randint(not self.lookahead, 1)

    def chain(self, hashes):
        return hashes[self.size + self.lookahead - 1 :: self.size]

    def refill(self, index, prompts, rng):
        """Replace the entries with others that are closed under prefixes."""
        new = {}
        for hashes in rng.sample(prompts, rng.randint(0, 3)):
            chain = self.chain(hashes)
            for depth, value in enumerate(chain[: rng.randint(0, len(chain))]):
                new[value] = rng.choice([1, 1, 2, 3, 4, LEADS, LEADS]) + FIRST * (depth == 0)
        apply(index, self.slot, dict.fromkeys(self.entries, 0) | new)
        self.entries = new

    def answer(self, hashes):
        tokens, reach = [0] * 4, 0
        for depth, value in enumerate(self.chain(hashes), 1):
            if self.shown and value in self.entries and depth * self.size + self.reserve <= len(hashes):
                reach = depth * self.size
                for tier in range((self.entries[value] & 7) - 1, 4):
                    tokens[tier] = reach
        return (*tokens, reach)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_answers_equal_a_scan(rng):
    index, workers = _native.Index(CANONICAL.native), {}
    trunk = [rng.randrange(2**32) for _ in range(rng.choice([40, 700]))]
    prompts = [trunk[: rng.randrange(len(trunk))] + [rng.randrange(9) for _ in range(50)] for _ in range(5)]
    hashes = [kvbus.block_hashes(prompt, 1, model="m") for prompt in prompts]
    for _ in range(40):
        name = f"w{rng.randrange(12)}"
        worker = workers[name] = workers.get(name) or Worker(index, name, rng)
        worker.refill(index, hashes, rng)
        assert index.count(worker.slot) == len(worker.entries)
        assert (
            index.digest(worker.slot) == sum(h * (2 * (m & 7) + 1) for h, m in worker.entries.items()) % 2**64
        )
        worker.shown = rng.random() < 0.9
        if worker.shown:
            index.show(worker.slot, worker.size, worker.lookahead, worker.reserve)
        else:
            index.hide(worker.slot)
        if rng.random() < 0.1:
            index.close(workers.pop(name).slot)

        number, tier = rng.randrange(5), rng.randrange(4)
        length = rng.choice([len(prompts[number]), rng.randrange(len(prompts[number]))])
        expected = {name: worker.answer(hashes[number][:length]) for name, worker in workers.items()}
        prompt = prompts[number][:length]
        assert index.survey(prompt, STATE, (), True) == {
            name: hit for name, hit in expected.items() if hit[4]
        }
        assert index.match(prompt, STATE, (), tier) == {
            name: hit[tier] for name, hit in expected.items() if hit[tier]
        }


def test_a_broken_closure_never_over_claims():
    rng, prompt = random.Random(1), list(range(200))
    hashes = kvbus.block_hashes(prompt, 1, model="m")
    for _ in range(100):
        index = _native.Index(CANONICAL.native)
        slot, present = index.open("w", 0), {0, *rng.sample(range(200), 120)}
        apply(index, slot, {hashes[depth]: 1 + FIRST * (depth == 0) for depth in present})
        index.show(slot, 1, 0, 1)
        assert index.match(prompt, STATE, (), 3)["w"] - 1 in present


def test_readers_see_whole_updates_while_the_table_grows_and_shrinks():
    index, prompt = _native.Index(CANONICAL.native), list(range(20_001))
    hashes = kvbus.block_hashes(prompt[:-1], 1, model="m")
    slot, seen, done = index.open("w", 0), set(), threading.Event()
    apply(index, slot, {hashes[0]: 1 + FIRST})
    index.show(slot, 1, 0, 1)
    small = index.bytes(slot)

    def read():
        while not done.is_set() or not seen:
            seen.add(index.match(prompt, STATE, (), 3).get("w"))

    reader = threading.Thread(target=read)
    reader.start()
    for mark in [1, 0] * 30:
        apply(index, slot, dict.fromkeys(hashes[1:], mark))
    done.set()
    reader.join()
    assert seen <= {1, 20_000}
    assert index.bytes(slot) == small
