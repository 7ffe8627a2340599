import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvbus
from support.rig import MODEL
from support.vllm import A, B, Vllm, stored

TOKENS = list(range(1000, 1200))


@given(
    st.sampled_from([1, 4, 6, 16]), st.sampled_from([1, 4, 16, 32]), st.integers(1, 12), st.integers(0, 200)
)
def test_hashes_match_to_the_last_block_end_that_both_sides_have(size, step, held, length):
    view = Vllm(stored(list(range(1, held + 1)), TOKENS[: held * size], block_size=size)).view
    hashes, stride = kvbus.block_hashes(TOKENS[:length], step, MODEL), math.lcm(size, step)
    for reserve in (True, False):
        expected = min(held * size, max(length - reserve, 0)) // stride * stride
        found = view.match_hashes(hashes, step, length, reserve=reserve)
        assert found == ({"w": (expected,) * 4} if expected else {})
    assert view.match_hashes(kvbus.block_hashes(TOKENS[:length], step, MODEL, salt="s"), step) == {}


def test_the_last_token_counts_only_with_no_reserve():
    view = Vllm(stored([1, 2], A + B)).view
    assert view.match_by_tier(A + B, MODEL)["w"].gpu == 16
    assert view.match_by_tier(A + B, MODEL, reserve=False)["w"].gpu == 32


@pytest.mark.parametrize(
    "arguments", [([-1], 16), ([1], 0), ([1], 16, 32), ([1, 2], 16, 31), ([1, 2], 2**31)]
)
def test_hashes_that_do_not_fit_are_refused(arguments):
    with pytest.raises(ValueError):
        Vllm(stored([1], A)).view.match_hashes(*arguments)
