"""Blocks that are placed by counting back, the search by tokens, and adapters' numbers."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from kvbus.base.hashing import canonical_hash
from kvbus.plugin import HitRules, Need, Scope, Tokens
from support.ledgers import entries, new_ledger
from support.models import Cache, apply_changes, prefix_hash

FULL = 8  # the block size of full attention, which names every one of its blocks
WINDOWS = st.lists(
    st.tuples(st.sampled_from([1, 2, 4]), st.just("last"), st.integers(1, 9), st.just(0)),
    min_size=1,
    max_size=3,
)


@settings(max_examples=150)
@given(WINDOWS, st.randoms(use_true_random=True))
def test_windows_of_smaller_blocks_are_placed_as_in_a_naive_cache(windows, rng):
    cache, ledger, stream = Cache([(FULL, "every"), *windows], HitRules()), new_ledger(FULL), {}
    for group, (size, _, span, _) in enumerate(windows, 1):
        ledger.group(group, size, Need.last(span))
    prompts = [
        tuple(rng.choice((0, 0, 0, 1)) if n % 3 == 0 else n for n in range(4 * FULL)) for _ in range(5)
    ]

    def hold(group, prefixes):
        ledger.hold([*map(hash, prefixes)], group)
        cache.copies.update(((Scope(), 0, prefix), group, 0) for prefix in prefixes)

    for _ in range(12):
        prompt = rng.choice(prompts)[: FULL * rng.randint(1, 4)]
        ends = range(FULL, len(prompt) + 1, FULL)
        ledger.name([hash(prompt[:end]) for end in ends], Tokens(prompt), FULL, parent=None, scope=Scope())
        hold(0, [prompt[:end] for end in ends])
        for group, (size, _, span, _) in rng.sample(list(enumerate(windows, 1)), len(windows)):
            kept = rng.sample(ends, rng.randint(1, len(ends)))
            listed = sorted({end - n * size for end in kept for n in range(span) if end > n * size})
            if dense := rng.random() < 0.2:
                listed = range(size, len(prompt) + 1, size)
            hashes = [hash(prompt[:end]) for end in listed]
            hold(group, [prompt[:end] for end in listed])
            if dense:
                ledger.name(hashes, Tokens(prompt), size, parent=None, scope=Scope())
            else:
                ledger.count_back(hashes, size)
        for key in rng.sample(list(cache.copies), len(cache.copies) // 6):
            ledger.drop([hash(key[0][2])], key[1])
            cache.copies -= Counter([key])
        apply_changes(stream, *ledger.native.flush())
        expected = cache.entries(lambda _: True)
        assert stream == {prefix_hash(tokens, "m"): mark for (_, tokens), mark in expected.items()}
        assert not ledger.caveats()
        if rng.random() < 0.2:
            saved, ledger = ledger.save(), new_ledger(FULL)
            ledger.restore(saved, with_caveats=True)


def test_a_run_that_ends_on_no_named_block_stays_unplaced():
    ledger = new_ledger(4)
    ledger.group(1, 2, Need.last(1))
    ledger.name([4, 8], Tokens(range(8)), 4, parent=None, scope=Scope())
    ledger.hold([6, 8, 10], 1)
    ledger.count_back([6, 8, 10], 2)
    assert (ledger.block(6).end, ledger.block(10), ledger.counters()["unplaced"]) == (6, None, 1)


def test_blocks_are_found_by_their_tokens_within_one_scope():
    ledger, salted = new_ledger(2), Scope(salt="s")
    ledger.name([1, 2, 3], Tokens(range(6)), 2, parent=None, scope=Scope())
    assert ledger.find(Tokens(range(4)), scope=Scope()) == [2]
    ledger.name([11, 12], Tokens(range(4)), 2, parent=None, scope=salted)
    ledger.name([4], Tokens([9, 9]), 2, parent=1, scope=Scope())
    ledger.name([21], Tokens(range(2)), 2, parent=None, scope=Scope())
    assert ledger.find(Tokens(range(4)), scope=salted) == [12]
    assert ledger.find(Tokens(range(2)), scope=Scope()) == [1, 21]
    assert [ledger.find(Tokens(tokens), 1) for tokens in ([2, 3, 4, 5], [9, 9], [2, 3, 4], [2, 9])] == [
        [3],
        [4],
        [],
        [],
    ]
    assert ledger.find(Tokens(range(2)), scope=Scope("sql")) == ledger.find(Tokens(range(2)), 99) == []


def test_first_blocks_are_still_found_after_many_have_come_and_gone():
    ledger = new_ledger(2)
    for number in range(1, 20_000):
        ledger.name([number], Tokens([number, 0]), 2, parent=None, scope=Scope())
        ledger.hold([1] if number == 1 else [])
        assert ledger.find(Tokens([number, 0]), scope=Scope()) == [number]
        ledger.native.flush()
    assert [ledger.find(Tokens([number, 0]), scope=Scope()) for number in (1, 2)] == [[1], []]


def test_clearing_an_adapter_spares_one_whose_name_has_the_same_short_hash():
    names = ("lora-151", "lora-243")
    assert len({canonical_hash().digest("adapter", name) % 2**15 for name in names}) == 1
    ledger = new_ledger(2)
    for number, name in enumerate(names):
        ledger.name([number], Tokens([7, 7]), 2, parent=None, scope=Scope(name))
        ledger.hold([number])
    for gone, kept in ((0, 1), (1, 0)):
        restored = new_ledger(2)
        restored.restore(ledger.save(), with_caveats=True)
        restored.clear_adapter(names[gone])
        assert set(entries(restored)) == {prefix_hash([7, 7], "m", names[kept])}


def test_more_adapters_than_the_ledger_can_tell_apart_are_a_loss():
    ledger = new_ledger(2)
    for number in range(2**14 + 1):
        assert ledger.complete
        ledger.name([number], Tokens([7, 7]), 2, parent=None, scope=Scope(str(number)))
        ledger.hold([number])
    assert (ledger.complete, ledger.counters()["held"]) == (False, 1)
