"""The ledger against a naive cache, under random stores, removals, orphans, groups and tiers."""

import itertools
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from kvbus.base.hashing import canonical_hash
from kvbus.plugin import HitRules, Need, Scope, Tier, Tokens
from kvbus.plugin.ledger import BridgeLedger
from support.models import Cache, apply_changes, prefix_hash

SCOPES = [Scope(), Scope("lora"), Scope(None, "salt")]
NEEDS = {"every": Need.every_block, "last": Need.last, "chunk": Need.since_chunk}
SIZES = st.sampled_from([1, 1, 2, 3])
GROUPS = st.lists(
    st.one_of(
        st.tuples(SIZES, st.just("every")),
        st.tuples(SIZES, st.just("last"), st.integers(1, 3), st.integers(0, 1)),
        st.tuples(SIZES, st.just("chunk"), st.integers(2, 7)),
    ),
    min_size=1,
    max_size=3,
)
RULES = st.just(HitRules()) | st.builds(
    HitRules,
    minimum_hit=st.integers(0, 3),
    offload_step=st.integers(1, 3),
    offload_gain=st.integers(0, 4),
    offload_alone=st.booleans(),
)


@cache
def canonical_of(scope, tokens):
    return prefix_hash(tokens, "m", *scope)


class Run:
    def __init__(self, groups, rules, rng):
        self.rng, self.cache, self.ledger = rng, Cache(groups, rules), BridgeLedger(canonical_hash(), "m")
        self.ledger.rules(rules)
        self.natives, self.named, self.unscoped, self.stream = {}, set(), set(), {}
        self.twins = rng.choice([0, 0.03, 0.2])
        self.counter = itertools.count(1)
        self.prompts = [
            tuple(rng.choice((5, 2**40)) if i % 3 == 0 else i for i in range(12)) for _ in range(4)
        ]
        self.tiers = rng.sample(list(Tier), rng.randint(1, 3))
        for number, (size, kind, *sizes) in enumerate(groups):
            self.ledger.group(number, size, NEEDS[kind](*sizes))

    def native(self, block):
        return self.natives.setdefault(block, next(self.counter))

    def pick(self, size):
        """A run of blocks of this size, and the block before it."""
        rng = self.rng
        origin, prompt = (
            (rng.choice(SCOPES[: rng.randint(1, 3)]), rng.random() < self.twins),
            rng.choice(self.prompts),
        )
        first = rng.choice([0, rng.randrange(12 // size)])
        ends = range((first + 1) * size, rng.randint(first + 1, 12 // size) * size + 1, size)
        return [(*origin, prompt[:end]) for end in ends], (*origin, prompt[: first * size])

    def name(self, blocks, before):
        """Name the blocks token by token, so that the tree is finer than any group."""
        *origin, tokens = blocks[-1]
        start = len(before[-1])
        fine = [(*origin, tokens[:end]) for end in range(start + 1, len(tokens) + 1)]
        if not start and fine[0] not in self.named and self.rng.random() < 0.2:
            self.unscoped.add(fine[0])
        scope = None if not start and fine[0] in self.unscoped else origin[0]
        parent = self.native(before) if start else None
        self.ledger.name([*map(self.native, fine)], Tokens(tokens[start:]), 1, parent=parent, scope=scope)
        self.named.update(fine)

    def step(self):
        rng, copies = self.rng, self.cache.copies
        group, tier = rng.randrange(len(self.cache.groups)), rng.choice(self.tiers)
        blocks, before = self.pick(self.cache.groups[group][0])
        roll, counted = rng.random(), rng.random() < 0.8
        if roll < 0.55:
            order = rng.choice(["name first", "name first", "hold first", "no name"])
            if order == "name first":
                self.name(blocks, before)
            for each in rng.choice([[group], range(len(self.cache.groups))]):
                size = self.cache.groups[each][0]
                ends = range(len(before[-1]) + 1, len(blocks[-1][-1]) + 1)
                held = [(*before[:2], blocks[-1][-1][:end]) for end in ends if end % size == 0]
                self.ledger.hold([*map(self.native, held)], each, tier, counted=counted)
                for block in held:
                    copies[block, each, tier] = copies[block, each, tier] * counted + 1
            if order == "hold first":
                self.name(blocks, before)
        elif roll < 0.85:
            blocks = rng.sample(blocks, rng.randint(1, len(blocks)))
            tiers = rng.choice([[tier], [tier], list(Tier)])
            self.ledger.drop(
                [*map(self.native, blocks)], group, tier if len(tiers) == 1 else None, counted=counted
            )
            for block, each in itertools.product(blocks, tiers):
                copies[block, group, each] = max(copies[block, group, each] - 1, 0) * counted
        elif roll < 0.92:
            self.ledger.move([*map(self.native, blocks)], group, tier)
            for block in blocks:
                copies[block, group, tier] = max([copies.pop((block, group, each), 0) for each in Tier])
        elif roll < 0.97 and self.unscoped:
            root = min(self.unscoped, key=self.native)
            self.unscoped.remove(root)
            self.ledger.rescope(self.native(root), root[0])
        elif roll < 0.99:
            self.ledger.clear(tier)
            for key in [key for key in copies if key[2] == tier]:
                del copies[key]
        else:
            self.ledger.clear()
            for known in (copies, self.named, self.unscoped):
                known.clear()

    def is_known(self, block):
        *origin, tokens = block
        path = [(*origin, tokens[:end]) for end in range(1, len(tokens) + 1)]
        return self.named.issuperset(path) and path[0] not in self.unscoped

    def check(self):
        native = self.ledger.native
        apply_changes(self.stream, *native.flush())
        self.cache.copies = +self.cache.copies
        expected = {canonical_of(*key): mark for key, mark in self.cache.entries(self.is_known).items()}
        assert self.stream == expected
        assert apply_changes({}, *native.snapshot()) == expected
        assert native.count == len(expected)
        assert native.digest == sum(value * (2 * (mark & 7) + 1) for value, mark in expected.items()) % 2**64
        assert native.held == len({block for block, _, _ in self.cache.copies})
        assert native.flush() == (b"", b"")
        if self.rng.random() < 0.1:  # go on from a checkpoint
            saved, self.ledger = self.ledger.save(), BridgeLedger(canonical_hash(), "m")
            self.ledger.restore(saved, with_caveats=True)
            self.ledger.rules(self.cache.rules)
            self.ledger.native.flush()


@settings(max_examples=400)
@given(GROUPS, RULES, st.randoms(use_true_random=True))
def test_the_stream_gives_the_models_entries(groups, rules, rng):
    run = Run(groups, rules, rng)
    for _ in range(25):
        for _ in range(rng.randint(1, 4)):
            run.step()
        run.check()
