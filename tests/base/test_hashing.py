"""The limits on names and salts."""

import tracemalloc

import pytest

import kvbus
from kvbus.base.hashing import LONGEST_NAME, LONGEST_SALT, CanonicalHash


@pytest.mark.parametrize(
    ("key", "longest"), [("model", LONGEST_NAME), ("adapter", LONGEST_NAME), ("salt", LONGEST_SALT)]
)
def test_a_text_over_its_limit_is_refused(key, longest):
    assert kvbus.block_hashes([1], 1, **{"model": "m", key: "x" * longest})
    with pytest.raises(ValueError, match=f"over {longest} characters") as refusal:
        kvbus.block_hashes([1], 1, **{"model": "m", key: "x" * (longest + 1)})
    assert "xx" not in str(refusal.value)


def test_long_salts_are_not_kept():
    canonical = CanonicalHash()
    tracemalloc.start()
    try:
        for number in range(1000):
            canonical.first_state("m", None, str(number).ljust(LONGEST_SALT))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
