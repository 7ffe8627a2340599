"""The conformance suite of every kind of index, against a scan of plain dicts."""

import math
import random
import threading
from array import array

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import kvbus
from kvbus.base.hashing import canonical_hash
from kvbus.consumer import batch
from kvbus.native import _native
from support.indexes import kind as kind
from support.models import FIRST, LEADS

CANONICAL = canonical_hash()
STATE = CANONICAL.first_state("m", None, None)


def apply(index, slot, changes):
    index.apply(slot, array("Q", changes).tobytes(), bytes(changes.values()))


def match_batch(index, prompts, names, media=None):
    states = np.full((len(prompts), 1), STATE, np.uint64)
    asked = batch.PromptBatch(prompts, None, states, batch.media_marks(CANONICAL, len(prompts), media))
    return batch.match(index, asked, names, threads=2).tolist()


class Worker:
    def __init__(self, index, name, rng):
        self.name, self.slot, self.entries, self.shown = name, index.open(name, 0), {}, False
        self.size, self.lookahead = rng.choice([1, 3, 16]), rng.choice([0, 0, 1, 2])
        self.reserve = self.lookahead + rng.randint(not self.lookahead, 1)
        self.whole_prompts = rng.random() < 0.5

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

    def answer(self, hashes, step=1, reserve=True):
        kept = self.reserve if reserve else self.lookahead
        tokens, reach = [0] * 4, 0
        for depth, value in enumerate(self.chain(hashes), 1):
            if depth * self.size % step or self.lookahead % step:
                continue
            if self.shown and value in self.entries and depth * self.size + kept <= len(hashes):
                reach = depth * self.size
                for tier in range((self.entries[value] & 7) - 1, 4):
                    tokens[tier] = reach
        last = self.entries.get(hashes[-1], 0) & 7 if hashes else 0
        if (
            self.whole_prompts
            and not self.lookahead
            and reach + math.lcm(self.size, step) == len(hashes)
            and last > 1
        ):
            tokens[last - 1 :] = [reach] * (5 - last)
        return (*tokens, reach)


@settings(max_examples=40)
@given(rng=st.randoms(use_true_random=True))
def test_answers_equal_a_scan(kind, rng):
    index, workers = kind(), {}
    trunk = [rng.randrange(2**32) for _ in range(rng.choice([40, 700]))]
    prompts = [trunk[: rng.randrange(len(trunk))] + [rng.randrange(9) for _ in range(50)] for _ in range(5)]
    items = [kvbus.Media(f"item {at}", at) for at in rng.sample(range(len(trunk) + 60), 4)]
    media = [items[: rng.choice([0, 3, 4])] for _ in prompts]
    hashes = [kvbus.block_hashes(p, 1, model="m", media=m) for p, m in zip(prompts, media, strict=True)]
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
            index.show(worker.slot, worker.size, worker.lookahead, worker.reserve, worker.whole_prompts)
        else:
            index.hide(worker.slot)
        if rng.random() < 0.1:
            index.close(workers.pop(name).slot)

        number, tier = rng.randrange(5), rng.randrange(4)
        length = rng.choice([len(prompts[number]), rng.randrange(len(prompts[number]))])
        expected = {name: worker.answer(hashes[number][:length]) for name, worker in workers.items()}
        prompt, marks = prompts[number][:length], CANONICAL.marks(media[number])
        assert index.survey(prompt, STATE, marks, True) == {
            name: hit for name, hit in expected.items() if hit[4]
        }
        assert index.survey(prompt, STATE, marks, True, kvbus.TierMatch) == {
            name: hit[:4] for name, hit in expected.items() if hit[3]
        }
        assert index.match(prompt, STATE, marks, tier) == {
            name: hit[tier] for name, hit in expected.items() if hit[tier]
        }

        step, reserve = rng.choice([1, 2, 3, 16]), rng.random() < 0.5
        known = hashes[number][:length]
        expected = {name: worker.answer(known, step, reserve) for name, worker in workers.items()}
        assert index.survey_hashes(array("Q", known[step - 1 :: step]), step, length, reserve) == {
            name: hit for name, hit in expected.items() if hit[4]
        }

    cuts = [(n, rng.choice([None, rng.randrange(len(prompts[n]))])) for n in rng.choices(range(5), k=40)]
    asked = [prompts[n][:cut] for n, cut in cuts]
    assert match_batch(index, asked, ["absent", *workers], [media[n] for n, _ in cuts]) == [
        [0] + [worker.answer(hashes[n][:cut])[3] for worker in workers.values()] for n, cut in cuts
    ]


def test_an_answer_owes_nothing_to_those_before_it(kind):
    """The same workers match time after time, while their depths, tiers and names change."""
    rng, index, prompt = random.Random(3), kind(), list(range(33))
    hashes = array("Q", kvbus.block_hashes(prompt, 4, model="m"))
    slots, held = {}, {}
    for step in range(150):
        if len(slots) < 12 or rng.random() < 0.1:
            if len(slots) == 12:
                index.close(slots.pop(gone := rng.choice(list(slots))))
                del held[gone]
            name = f"w{step}"
            slots[name] = index.open(name, 0)
            index.show(slots[name], 4, 0, 1)
        else:
            name = rng.choice(list(slots))
        blocks, mark = held[name] = rng.choice([1, 3, 3, 3, 4, 8]), rng.choice([1, 1, 2])
        marks = [mark + 8, *[mark] * (blocks - 1), *[0] * (8 - blocks)]
        index.apply(slots[name], hashes.tobytes(), bytes(marks))
        for tier in rng.choices([0, 3, 3, 3], k=2):
            answer = index.match(prompt, STATE, (), tier)
            assert answer == {name: 4 * blocks for name, (blocks, mark) in held.items() if mark <= tier + 1}
            answer.clear()


def test_the_last_change_to_a_hash_wins(kind):
    rng, index, prompt = random.Random(2), kind(), list(range(301))
    hashes = kvbus.block_hashes(prompt[:-1], 1, model="m")
    workers = {index.open(name, 0): {} for name in "abc"}
    for _ in range(20):
        for slot in rng.choices(list(workers), k=5):
            changes = [
                (rng.choice(hashes), rng.choice([0, 0, 1, 2, LEADS])) for _ in range(rng.choice([3, 2000]))
            ]
            index.apply(slot, array("Q", (value for value, _ in changes)), bytes(mark for _, mark in changes))
            workers[slot].update(changes)
        for slot, entries in workers.items():
            assert index.count(slot) == sum(map(bool, entries.values()))
            assert index.digest(slot) == sum(h * (2 * m + 1) for h, m in entries.items() if m) % 2**64


def test_long_prompts_match_wherever_they_start_in_a_batch(kind):
    index, prompt = kind(), np.random.default_rng(3).integers(2**32, size=70_000)
    hashes = kvbus.block_hashes(prompt, 7, model="m")
    slot = index.open("w", len(hashes))
    apply(index, slot, dict.fromkeys(hashes, 1) | {hashes[0]: 1 + FIRST})
    index.show(slot, 7, 0, 1)
    lengths = [16**power + more for power in (4, 3, 2, 1) for more in (0, -1, 1, 9)] + [70_000]
    assert match_batch(index, [prompt[:n] for n in lengths], ["w"]) == [[(n - 1) // 7 * 7] for n in lengths]


def test_a_broken_closure_never_over_claims(kind):
    rng, prompt = random.Random(1), list(range(200))
    hashes = kvbus.block_hashes(prompt, 1, model="m")
    index = kind()
    for _ in range(100):
        slot, present = index.open("w", 0), {0, *rng.sample(range(200), 120)}
        apply(index, slot, {hashes[depth]: 1 + FIRST * (depth == 0) for depth in present})
        index.show(slot, 1, 0, 1)
        assert index.match(prompt, STATE, (), 3)["w"] - 1 in present
        index.close(slot)


def test_readers_see_whole_updates_while_the_table_grows_and_shrinks(kind):
    index, prompt = kind(), list(range(20_001))
    hashes = kvbus.block_hashes(prompt[:-1], 1, model="m")
    slot, seen, done = index.open("w", 0), set(), threading.Event()
    apply(index, slot, {hashes[0]: 1 + FIRST})
    index.show(slot, 1, 0, 1)
    small = index.bytes(slot)

    def read():
        while not done.is_set() or not seen:
            seen.add(index.match(prompt, STATE, (), 3).get("w"))
            seen.update(row[0] for row in match_batch(index, [prompt] * 2, ["w"]))

    reader = threading.Thread(target=read)
    reader.start()
    for mark in [1, 0] * 30:
        apply(index, slot, dict.fromkeys(hashes[1:], mark))
    done.set()
    reader.join()
    assert seen <= {1, 20_000}
    assert (index.count(slot), index.bytes(slot)) == (1, small)


def test_a_batch_never_credits_a_worker_with_the_entries_of_its_successor(kind):
    index, prompt = kind(), np.arange(2001)
    hashes, seen, done = kvbus.block_hashes(prompt, 1000, model="m"), set(), threading.Event()

    def read():
        while not done.is_set() or not seen:
            seen.update(map(tuple, match_batch(index, [prompt] * 64, ["1", "2"])))

    reader = threading.Thread(target=read)
    reader.start()
    for depth in [1, 2] * 30:
        slot = index.open(str(depth), 0)
        index.show(slot, 1000, 0, 1)
        apply(index, slot, dict.fromkeys(hashes[:depth], 1) | {hashes[0]: 1 + FIRST})
        index.match(prompt, STATE, (), 3)  # lets the reader run
        index.close(slot)
    done.set()
    reader.join()
    assert seen <= {(0, 0), (1000, 0), (0, 2000)}


def test_crowded_hashes_come_and_go_without_loss():
    """Hashes share their first bits, their last bits or both, so many overflow their buckets and look alike."""
    rng, index, entries = random.Random(0), _native.Index(CANONICAL.native), {}
    slot = index.open("w", 0)
    highs = [0, 1, 2**31, 2**32 - 1]

    def new_hash():
        high = rng.choice(highs) if rng.random() < 0.3 else rng.getrandbits(32)
        return high << 32 | (rng.choice([0, 1]) if rng.random() < 0.1 else rng.getrandbits(29)) << 3

    for size in [*range(200, 4000, 200), *[4000] * 30, *range(4000, -1, -400)]:
        changes = dict.fromkeys(rng.sample(list(entries), max(len(entries) // 5, len(entries) - size)), 0)
        changes |= {new_hash(): rng.randint(1, 5) for _ in range(size - len(entries) + len(changes))}
        apply(index, slot, changes)
        entries = {value: mark for value, mark in (entries | changes).items() if mark}
        assert index.count(slot) == len(entries)
        assert index.digest(slot) == sum(value * (2 * mark + 1) for value, mark in entries.items()) % 2**64
