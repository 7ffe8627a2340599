"""Long chains under a cache's real churn, against a naive cache. The random model's trees are too small for this."""

import itertools
from collections import OrderedDict
from random import Random

import pytest

from kvbus import block_hashes
from kvbus.base.hashing import canonical_hash
from kvbus.plugin import Scope, Tokens
from kvbus.plugin.ledger import BridgeLedger
from support.ledgers import entries, new_ledger
from support.models import apply_changes

ADAPTERS = (None, "a", "b")


class Engine:
    """A block has one token, which is also its native hash. The least recently used leaves are evicted."""

    def __init__(self, capacity, seed):
        self.ledger, self.capacity, self.rng = new_ledger(), capacity, Random(seed)
        self.held, self.stream, self.tokens = OrderedDict(), {}, itertools.count(1)
        self.prompts = []

    def extend(self, adapter, prompt, count):
        """Make the prompt longer, and store whatever of it is not held."""
        prompt += itertools.islice(self.tokens, count)
        start = next(n for n in range(len(prompt), -1, -1) if not n or prompt[n - 1] in self.held)
        parent, new = prompt[start - 1] if start else None, prompt[start:]
        self.ledger.name(new, Tokens(new), 1, parent=parent, scope=Scope(adapter))
        self.ledger.hold(new)
        self.held.update(dict.fromkeys(new, adapter))

    def serve(self, at_once, decoded):
        rng, running = self.rng, []
        for _ in range(at_once):
            forks = self.prompts and rng.random() < 0.6
            adapter, before = rng.choice(self.prompts[-200:]) if forks else (rng.choice(ADAPTERS), [])
            running.append((adapter, before[: rng.randint(0, len(before))]))
            self.extend(*running[-1], rng.randint(1, 400))
        for _, request in itertools.product(range(decoded), running):
            self.extend(*request, 1)
        for _, prompt in running:
            for block in reversed(prompt):
                self.held.move_to_end(block)
        self.prompts += running
        self.ledger.drop([self.held.popitem(last=False)[0] for _ in range(len(self.held) - self.capacity)])
        apply_changes(self.stream, *self.ledger.native.flush())

    def check(self):
        expected = set()
        for adapter, prompt in self.prompts:
            expected.update(
                block_hashes([*itertools.takewhile(self.held.__contains__, prompt)], 1, "m", adapter)
            )
        assert self.stream.keys() == expected
        assert self.ledger.native.held == len(self.held)


@pytest.mark.parametrize(("seed", "decoded"), [(0, 0), (1, 5), (2, 60)])
def test_churn_checkpoints_and_cleared_adapters_keep_every_entry_right(seed, decoded):
    engine = Engine(30_000, seed)
    for number in range(1, 121):
        engine.serve(8, decoded)
        if number % 40 == 30:
            saved, engine.ledger = engine.ledger.save(), BridgeLedger(canonical_hash(), "m")
            engine.ledger.restore(saved, with_caveats=True)
            assert entries(engine.ledger) == engine.stream
        if number % 40 == 0:
            engine.check()
            engine.ledger.clear_adapter("a")
            engine.held = OrderedDict(item for item in engine.held.items() if item[1] != "a")
    engine.serve(1, 0)
    engine.check()


def test_blocks_that_arrive_interleaved_end_up_as_small_as_those_of_one_store():
    whole, interleaved = Engine(10**6, 0), Engine(10**6, 0)
    for _ in range(100):
        whole.extend(None, [], 2000)
    whole.ledger.native.flush()
    prompts = [[] for _ in range(100)]
    for _ in range(1000):
        for prompt in prompts:
            interleaved.extend(None, prompt, 2)
        interleaved.ledger.native.flush()
    assert interleaved.ledger.native.held == whole.ledger.native.held
    assert interleaved.ledger.native.bytes < 1.2 * whole.ledger.native.bytes


def test_a_block_that_keeps_coming_back_keeps_its_name():
    ledger = new_ledger()
    ledger.name([1], Tokens([1]), 1, parent=None, scope=Scope())
    for first in range(10, 30_000, 10):
        others = list(range(first, first + 10))
        ledger.name(others, Tokens(others), 1, parent=None, scope=Scope())
        ledger.hold([1])
        ledger.drop([1])
        ledger.native.flush()
        assert ledger.block(1)
