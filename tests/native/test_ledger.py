"""The ledger's bounds, losses and refusals, which the random model does not reach."""

import pytest

from kvbus.base.hashing import Media, canonical_hash
from kvbus.plugin import Need, Scope, Tier, Tokens
from kvbus.plugin.ledger import SPARE_NAMES, BridgeLedger
from support.ledgers import entries, new_ledger
from support.models import prefix_hash


@pytest.fixture
def ledger():
    return new_ledger()


def store(ledger, hashes, parent=None, tokens=None, scope=Scope(), **options):  # noqa: B008
    """Blocks of one token, which is the block's hash unless `tokens` is given."""
    ledger.name(hashes, Tokens(tokens or hashes), 1, parent=parent, scope=scope, **options)
    ledger.hold(hashes)


def prefixes(tokens, **scope):
    return {prefix_hash(tokens[:n], "m", **scope) for n in range(1, len(tokens) + 1)}


def churn(ledger, chains, first=10**6):
    for start in range(first, first + 10 * chains, 10):
        hashes = list(range(start, start + 10))
        store(ledger, hashes)
        ledger.native.flush()
        ledger.drop(hashes)
    ledger.native.flush()


def test_a_removed_parents_name_outlives_the_queue_while_a_child_is_held(ledger):
    store(ledger, [1, 2, 3])
    ledger.drop([1])
    churn(ledger, SPARE_NAMES // 5)
    assert entries(ledger) == {}
    ledger.hold([1])
    assert entries(ledger).keys() == prefixes([1, 2, 3])


def test_a_released_name_waits_its_turn_and_then_goes(ledger):
    store(ledger, [1])
    store(ledger, [2])
    ledger.drop([1, 2])
    churn(ledger, SPARE_NAMES // 20)
    ledger.hold([1], tier=Tier.CPU)
    churn(ledger, SPARE_NAMES // 5, first=10**7)
    ledger.hold([2], tier=Tier.CPU)
    assert entries(ledger).keys() == prefixes([1])


def test_memory_returns_after_a_peak(ledger):
    churn(ledger, SPARE_NAMES // 5)
    before = ledger.native.bytes
    store(ledger, [1, 2])
    chains = [list(range(start, start + 100)) for start in range(10**7, 10**7 + 200_000, 100)]
    for hashes in chains:
        store(ledger, hashes)
    assert len(entries(ledger)) == 200_002
    for hashes in chains:
        ledger.drop(hashes)
    assert entries(ledger).keys() == prefixes([1, 2])
    assert ledger.native.names < SPARE_NAMES + 200
    assert ledger.native.bytes < 1.5 * before
    store(ledger, [3], parent=2)
    assert entries(ledger).keys() == prefixes([1, 2, 3])


def test_orphans_and_nameless_holds_are_bounded(ledger):
    for number in range(1, 3 * SPARE_NAMES):
        store(ledger, [number], parent=-number)
        ledger.hold([10**9 + number], tier=Tier.CPU)
        ledger.native.flush()
    assert ledger.native.names < 1.2 * SPARE_NAMES
    assert ledger.native.forgotten > 0
    assert set(ledger.caveats().values()) == {"low"}


def test_past_its_limit_the_oldest_leaves_go_first(ledger):
    ledger.limit(80)
    store(ledger, [1, 2])
    for leaf in range(100, 300):
        store(ledger, [leaf], parent=2)
        ledger.native.flush()
    found = entries(ledger).keys()
    assert len(found) <= 80
    assert found >= prefixes([1, 2, 299]) | prefixes([1, 2, 250])
    assert prefix_hash([1, 2, 100], "m") not in found


def test_after_a_loss_a_store_brings_its_ancestors_back(ledger):
    chain = list(range(1, 3 * SPARE_NAMES))
    store(ledger, chain)
    store(ledger, [10**6], parent=1)
    ledger.lost("a gap")
    assert entries(ledger) == {}
    store(ledger, [10**7], parent=chain[-1])
    assert len(entries(ledger)) == len(chain) + 1
    ledger.drop([2])  # it came back as one copy
    assert entries(ledger).keys() == prefixes([1])


def test_only_a_gpu_store_in_a_full_attention_group_proves_its_ancestors(ledger):
    store(ledger, [1, 2, 3])
    ledger.lost("a gap")
    ledger.hold([3], tier=Tier.CPU)
    assert entries(ledger) == {}
    ledger.group(0, 1, Need.last(None))
    ledger.hold([3])
    assert entries(ledger) == {}


def test_with_no_loss_a_store_proves_nothing(ledger):
    store(ledger, [1, 2])
    ledger.drop([1])
    store(ledger, [3], parent=2)
    assert entries(ledger) == {}


def test_a_hash_under_two_scopes_holds_for_both_and_children_keep_to_their_adapter(ledger):
    store(ledger, [1], scope=Scope("x"))
    store(ledger, [1], scope=Scope(None, "x"))
    store(ledger, [2], parent=1, scope=Scope("x"))
    ledger.drop([1])
    assert entries(ledger).keys() == prefixes([1, 2], adapter="x") | prefixes([1], salt="x")
    ledger.drop([1])
    assert entries(ledger) == {}


def test_a_released_hash_that_is_named_anew_does_not_revive_its_old_tokens(ledger):
    store(ledger, [1], tokens=[50])
    ledger.drop([1])
    store(ledger, [1], tokens=[60])
    assert entries(ledger).keys() == prefixes([60])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_groups_of_two_block_sizes_may_each_name_the_blocks(ledger, order):
    ledger.group(0, 2, Need.every_block())
    ledger.group(1, 1, Need.last(2))
    for group in order:
        hashes = [1, 2, 3, 4] if group else [2, 4]
        ledger.name(hashes, Tokens([1, 2, 3, 4]), 4 // len(hashes), parent=None, scope=Scope())
        ledger.hold(hashes, group)
        ledger.native.flush()
    ledger.drop([1], 1)
    assert entries(ledger) == {prefix_hash([1, 2], "m"): 5 + 8, prefix_hash([1, 2, 3, 4], "m"): 1}


def test_lookahead_and_media_survive_a_late_parent_and_a_late_scope(ledger):
    tokens = [10, 11, 12, 13, 14]
    store(ledger, [2, 3], parent=1, tokens=tokens[1:], lookahead=2, media=[Media("a", 1), Media("b", 3)])
    store(ledger, [1], tokens=tokens[:3], scope=None, lookahead=2, media=[Media("a", 2)])
    assert entries(ledger) == {}
    ledger.rescope(1, Scope("x"))
    assert entries(ledger).keys() == {
        prefix_hash(tokens[:n], "m", "x", media=[("a", 2), ("b", 4)]) for n in (3, 4, 5)
    }


def test_nothing_at_or_below_an_opaque_block_is_published(ledger):
    store(ledger, [1, 2], nameable=1)
    store(ledger, [3], parent=2)
    assert entries(ledger).keys() == prefixes([1])


@pytest.mark.parametrize(
    ("hashes", "parent", "cause"),
    [([5], 5, "own parent"), ([5, 6, 5], None, "repeats"), ([1], 2, "two depths"), ([8], 9, "own ancestor")],
)
def test_impossible_chains_are_refused(ledger, hashes, parent, cause):
    store(ledger, [1, 2])
    store(ledger, [9], parent=8)
    with pytest.raises(ValueError, match=cause):
        store(ledger, hashes, parent)
    assert entries(ledger).keys() == prefixes([1, 2])


def test_a_translator_can_ask_about_blocks(ledger):
    store(ledger, [1, 2, 3])
    ledger.drop([2])
    assert ledger.block(2) == (1, 2, True, True, False, True)
    assert ledger.block(4) is None
    assert (ledger.descendants(1, 10), ledger.descendants(1, 1)) == ([2, 3], [2])


@pytest.mark.parametrize(("plugin_limit", "held"), [(None, 100), (48, 42)])
def test_a_checkpoint_keeps_the_plugins_limit_but_not_the_operators(plugin_limit, held):
    old, new = BridgeLedger(canonical_hash(), "m"), BridgeLedger(canonical_hash(), "m")
    old.cap(10)
    if plugin_limit:
        old.limit(plugin_limit)
    new.cap(1000)
    new.restore(old.save(), with_caveats=True)
    new.group(0, 1, Need.every_block())
    new.name(range(1, 101), Tokens(range(100)), 1, parent=None, scope=Scope())
    new.hold(range(1, 101))
    new.native.flush()
    assert new.native.held == held


def test_a_block_that_is_evicted_and_stored_again_counts_as_returned_unless_a_flush_came_between(ledger):
    store(ledger, [1, 2, 3])
    ledger.flush()
    ledger.drop([3, 2])
    store(ledger, [4], parent=1)
    assert ledger.counters()["returned"] == 0
    store(ledger, [2], parent=1)
    assert ledger.counters()["returned"] == 1
    ledger.flush()
    store(ledger, [3], parent=2)
    ledger.clear()
    assert ledger.counters()["returned"] == 1
