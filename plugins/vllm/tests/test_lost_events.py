"""Events that are lost, repeated or out of order."""

import pytest

from support.vllm import END, A, B, C, Vllm, removed, stored

ALL = stored([1, 2, 3], A + B + C)
WINDOW = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 17}


@pytest.mark.parametrize(
    ("batches", "tokens", "accuracy"),
    [
        pytest.param({0: [stored([1], A)], 2: [stored([3], C, 2)]}, 0, "at_least", id="dropped store"),
        pytest.param({0: [ALL], 2: []}, 0, "at_least", id="dropped removal"),
        pytest.param({0: [ALL], 2: [stored([3], C, 2)]}, 48, "at_least", id="a hot prefix returns"),
        pytest.param({900: [stored([3], C, 2)]}, 0, "at_least", id="late start"),
        pytest.param(
            {0: [stored([2, 3], B + C, 1)], 1: [stored([1], A)]}, 48, "exact", id="child before parent"
        ),
        pytest.param({0: [ALL, removed(2)]}, 16, "exact", id="parent removed"),
        pytest.param({0: [ALL, removed(2)], 1: [stored([2], B, 1)]}, 48, "exact", id="and stored again"),
        pytest.param({0: [ALL, ALL, removed(1, 2, 3)]}, 48, "exact", id="stored twice, removed once"),
        pytest.param({0: [ALL | WINDOW, removed(1, 2)]}, 48, "exact", id="a window group alone"),
        pytest.param({0: [ALL | {"kv_cache_spec_kind": "mamba"}]}, 48, "exact", id="a Mamba group alone"),
        pytest.param({0: [ALL, {"type": "Novel"}, removed(3)]}, 32, "estimate", id="unknown event type"),
        pytest.param(
            {0: [ALL], 2**64 - 1: [], 1: [stored([3], C, 2)]}, 48, "at_least", id="huge sequence number"
        ),
        pytest.param(
            {0: [ALL, stored([4], A, extra_keys=[["tenant"]]), removed(4)]},
            48,
            "exact",
            id="another tenant's eviction",
        ),
    ],
)
def test_lost_reordered_and_repeated_events_give_the_right_hit_and_accuracy(batches, tokens, accuracy):
    rig = Vllm()
    for sequence, events in batches.items():
        rig.send(*events, sequence=sequence)
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (tokens, accuracy)


def test_batch_0_after_batch_500_is_a_new_life_even_on_one_connection():
    rig = Vllm(ALL)
    for _ in range(500):
        rig.send()
    rig.send(stored([9], B), sequence=0)
    assert (rig.match(A + B + END), rig.match(B + END), rig.status.accuracy) == (0, 16, "exact")


def test_a_store_lost_inside_the_engine_leaves_no_gap_but_shows_in_its_children():
    rig = Vllm(stored([1], A), stored([3], C, parent=2))
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (16, "at_least")
