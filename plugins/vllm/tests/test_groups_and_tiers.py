"""Block sizes, sliding windows, recurrent state and offload tiers."""

import pytest

from support.rig import MODEL
from support.vllm import END, A, B, C, Vllm, removed, stored

FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}


WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 33}


def test_the_events_give_the_block_size():
    prompt = list(range(2200))
    rig = Vllm(stored([1, 2], prompt[:2112], block_size=1056))
    for size in (32, 64):
        Vllm(stored([1, 2], prompt[: 2 * size], block_size=size), name=str(size), pipeline=rig.pipeline)
    assert rig.view.match(prompt, MODEL) == {"w": 2112, "32": 64, "64": 128}
    assert rig.view.match(prompt[:48] + A + B, MODEL) == {"32": 32}


def test_a_hit_needs_the_last_window_and_no_more():
    rig = Vllm(stored([1, 2, 3], A + B + C, **WINDOW), stored([1, 2, 3], A + B + C, **FULL))
    rig.send(removed(1, group_idx=0))
    assert [rig.match(prompt + END) for prompt in (A + B + C, A + B, A)] == [48, 0, 0]
    rig.send(removed(3, group_idx=0), stored([1], A, **WINDOW))
    assert rig.match(A + B + C + END) == 32


def test_three_blocks_with_one_hash_are_never_paired_by_guess():
    rig = Vllm(stored([2], A + B + C, kv_cache_spec_kind="mamba"))
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (0, "at_least")
    rig.send(stored([1, 2, 3], A + B + C, **FULL))
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (32, "exact")


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
def test_a_tokenless_cpu_store_is_a_cpu_hit(order):
    events = [
        stored([1], A, medium="gpu"),
        stored([1], [], block_size=0, medium="CPU"),
        removed(1, medium="GPU"),
    ]
    rig = Vllm()
    for number in order:
        rig.send(events[number])
    assert rig.view.match_by_tier(A + END, MODEL) == {"w": (0, 16, 16, 16)}
    rig.send(removed(9, medium="CPU"))  # until a tier has announced an eviction, it may over-claim
    assert (rig.match(A + END), rig.status.accuracy) == (16, "exact")


def test_an_unknown_tier_is_not_the_gpu():
    rig = Vllm(stored([1], A), stored([2], B, parent=1, medium="TAPE"), removed(1, medium="TAPE"))
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "at_least")
