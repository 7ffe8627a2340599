"""Orphans and re-keyed blocks, beside a naive model: the set of prefixes that the engine has."""

from random import Random

import pytest

from kvbus.plugin.ledger import SPARE_NAMES
from kvbus_trtllm.groups import LEAK_FACTOR
from support.trtllm import PROMPT, V1, V2, Trtllm

BOTH = pytest.mark.parametrize("manager", [V1, V2], ids=repr)
CHAIN = tuple(PROMPT[:12])  # P, C, D


def prefixes(tokens):
    return [tuple(tokens[:end]) for end in range(4, len(tokens) + 1, 4)]


class Cache:
    def __init__(self, manager, capacity=1000):
        self.manager, self.held = manager, {}  # a prefix, and its hash; the oldest first
        self.worker = Trtllm(manager.created([capacity, 0]))

    def store(self, tokens):
        """V1 lists the missing blocks in one event, whatever lies between them."""
        hashes = self.manager.hashes(tokens)
        missing = [number for number, prefix in enumerate(prefixes(tokens)) if prefix not in self.held]
        self.held |= zip(prefixes(tokens), hashes, strict=True)
        runs = [missing] if self.manager is V1 else [[number] for number in missing]
        self.worker.send(*(self.manager.stored(tokens, run, hashes=hashes) for run in runs if run))

    def remove(self, *gone):
        self.worker.send(self.manager.removed(*(self.held.pop(prefix) for prefix in gone)))

    def free(self, top):
        self.remove(*(prefix for prefix in reversed(self.held) if prefix[: len(top)] == top))

    def check(self, tokens):
        expected = 4 * [*(prefix in self.held for prefix in prefixes(tokens)), False].index(False)
        assert self.worker.match([*tokens, 0]) == expected
        return expected

    def tables(self):
        return {name: self.worker.status.counters[name] for name in ("held", "gpu", "unplaced", "unscoped")}


@BOTH
def test_removing_an_orphaned_child(manager):
    cache = Cache(manager)
    cache.store(CHAIN)
    cache.remove(CHAIN[:4])
    cache.remove(CHAIN[:8])
    assert cache.check(CHAIN) == 0
    cache.store(CHAIN[:4])
    assert cache.check(CHAIN) == 4
    cache.store(CHAIN[:8])
    assert cache.check(CHAIN) == 12


@BOTH
def test_freeing_an_orphaned_subtree(manager):
    cache = Cache(manager)
    empty = cache.tables()
    for tokens in (CHAIN, (*CHAIN[:8], 9, 9, 9, 9)):
        cache.store(tokens)
    cache.remove(CHAIN[:4])
    cache.free(CHAIN[:8])
    assert cache.tables() == empty
    cache.store(CHAIN[:4])
    assert cache.check(CHAIN) == 4


def test_a_store_that_re_keys_a_block_with_children():
    """C's slot takes other tokens, with no word of C or D. Neither may end up below the new block."""
    cache, rekeyed = Cache(V1), (*CHAIN[:6], 9, 9)
    cache.store(CHAIN)
    cache.store(rekeyed)
    assert cache.check(rekeyed + CHAIN[8:]) == 8
    assert (cache.check(CHAIN), cache.worker.status.accuracy) == (12, "at_most")  # the engine may have 4

    cache.worker.send(V1.stored(CHAIN, only=[1]))  # the new hash can equal the old, and is no second copy
    cache.remove(CHAIN[:8])
    assert (cache.check(CHAIN), cache.check(rekeyed)) == (4, 8)
    cache.free(CHAIN[:4])
    assert not any(cache.tables().values())


def test_v2_re_keys_by_a_removal_and_a_store():
    cache = Cache(V2)
    cache.store(CHAIN[:4])
    cache.worker.send(V2.stored(CHAIN[:6], only=[1]), V2.removed(V2.hashes(CHAIN[:6])[1]))
    cache.store(CHAIN)
    assert (cache.check(CHAIN), cache.tables()["held"]) == (12, 3)


@BOTH
def test_a_long_loop_under_one_system_prefix(manager):
    random, cache, system = Random(13571), Cache(manager), tuple(PROMPT[:8])
    empty, prompts, hits = cache.tables(), [system], 0
    for step in range(2000):
        base = random.choice(prompts[-30:])
        prompts.append(base[: random.randrange(8, min(len(base), 32) + 1, 4)])
        prompts[-1] += tuple(random.choices(range(1000), k=4 * random.randrange(8)))
        cache.store(prompts[-1])
        while len(cache.held) > 120:  # any block may go, and leave orphans
            cache.remove(*random.sample(list(cache.held)[:40], 8))
        if step % 50 == 0:
            cache.free(random.choice(list(cache.held)))
        hits += sum(cache.check(random.choice(prompts[-30:])) > 8 for _ in range(3))
    assert hits > 2000
    assert cache.tables()["held"] == len(cache.held)
    cache.free(())
    assert cache.tables() == empty
    assert cache.worker.feed.workers[0].ledger.native.count == 0
    # Released names wait in a queue of fixed length, with the ancestors that they need.
    assert cache.worker.status.counters["names"] < 1.1 * SPARE_NAMES


def test_leaked_hashes_are_bounded_and_the_oldest_leaves_go_first():
    cache, system = Cache(V1, capacity=20), tuple(PROMPT[:8])
    prompts = [(*system, *[number] * 8) for number in range(500)]
    for prompt in prompts:
        cache.store(prompt)
        assert cache.tables()["held"] <= LEAK_FACTOR * 20
    assert [cache.worker.match([*prompts[number], 0]) for number in (0, -20, -1)] == [8, 16, 16]
