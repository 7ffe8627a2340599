"""`v1_block_key`, the 64-bit hash that both managers use by default.

A first block is tried under many salts, and a long store is checked block by block. To keep that quick in
Python, the values are packed side by side into one long integer, like the lanes of a SIMD register. Each step
of the hash is then one operation for all of them.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

MediaKeys: TypeAlias = Sequence[tuple[bytes, int]]  # a digest, and an offset within its item

MASK = 2**64 - 1
_K1, _K2, _GOLDEN = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B9
_UNDO_K1, _UNDO_K2 = pow(_K1, -1, 2**64), pow(_K2, -1, 2**64)


class _Lanes:
    """Packs 64-bit values into one integer, with `spare` bytes above each to catch its overflow."""

    def __init__(self, count: int, spare: int = 8) -> None:
        self._layout = struct.Struct("<" + f"Q{spare}x" * count)
        self.ones = self.pack([1] * count)
        self.golden = self.ones * _GOLDEN
        self.low32, self.low64 = self.ones * 0xFFFFFFFF, self.ones * MASK

    def pack(self, values: Sequence[int]) -> int:
        return int.from_bytes(self._layout.pack(*values), "little")

    def unpack(self, packed: int) -> tuple[int, ...]:
        return self._layout.unpack(packed.to_bytes(self._layout.size, "little"))


_lanes = lru_cache(64)(_Lanes)


def mix32(values: Sequence[int]) -> tuple[int, ...]:
    lanes = _lanes(len(values), 0)
    return lanes.unpack(_mix32(lanes, values))


def _mix32(lanes: _Lanes, values: Sequence[int]) -> int:
    low = lanes.low32
    x = lanes.pack(values) & low
    x = ((x ^ x >> 16) & low) * 0x045D9F3B & low
    x = ((x ^ x >> 16) & low) * 0x045D9F3B & low
    return ((x ^ x >> 16) & low) + lanes.golden & low


def mix64(x: int) -> int:
    x = (x ^ x >> 30) * _K1 & MASK
    x = (x ^ x >> 27) * _K2 & MASK
    return (x ^ x >> 31) + _GOLDEN & MASK


def fold(state: int, values: Sequence[int]) -> int:
    for value in values:
        state = (state ^ (value + (state << 6) + (state >> 2))) & MASK
    return state


def finish(state: int, adapter_id: int | None, media: MediaKeys) -> int:
    """Return a block's hash, given the hash state after its tokens."""
    if adapter_id is not None:
        state = fold(state, [mix64(adapter_id)])
    for digest, offset in media:
        state = fold(state, [*mix32(struct.unpack("<8I", digest)), mix64(offset)])
    return state


def finish_early(state: int) -> int:
    """As `finish`, for releases of early 2025. They end with an adapter id and a flag, both 0 for none."""
    return fold(state, [_GOLDEN, _GOLDEN])


def after_tokens(parent: int, tokens: Sequence[int]) -> int:
    """Return the hash state after the tokens of a block that is unsalted or is not a first block."""
    return fold(len(tokens) ^ (parent * _K1 & MASK), mix32(tokens))


def block_hash(
    parent: int,
    tokens: Sequence[int],
    adapter_id: int | None = None,
    salt_id: int | None = None,
    media: MediaKeys = (),
    extra_ids: Sequence[int] = (),
) -> int:
    """Return a block's hash. `parent` is its parent's hash, or 0 for a first block."""
    values: Sequence[int] = mix32(tokens)
    if extra_ids:
        values = [value for pair in zip(values, map(mix64, extra_ids), strict=True) for value in pair]
    if salt_id is not None and not parent:
        values = [mix64(salt_id), *values]
    return finish(fold(len(tokens) ^ (parent * _K1 & MASK), values), adapter_id, media)


def adapter_between(state: int, reported: int) -> int:
    """Return the adapter id that leads from this state to this hash. A wrong state gives a random id."""
    return _adapters_between(_lanes(1), state, reported)


def solve_chain(hashes: Sequence[int], tokens: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """Hash each block but the first as a child of the one before it.

    Return the state after each block's tokens, and the adapter id that would lead from there to its hash.
    """
    count, size = len(hashes) - 1, len(tokens) // len(hashes)
    narrow, wide = _lanes(count, 2), _lanes(count)
    low, packed = narrow.low64, narrow.pack([size ^ parent * _K1 & MASK for parent in hashes[:-1]])
    for position in range(size, 2 * size):
        packed = (packed ^ _mix32(narrow, tokens[position::size]) + (packed << 6) + (packed >> 2)) & low
    states = narrow.unpack(packed)
    return states, wide.unpack(_adapters_between(wide, wide.pack(states), wide.pack(hashes[1:])))


def _adapters_between(lanes: _Lanes, states: int, reported: int) -> int:
    ones, low = lanes.ones, lanes.low64
    # The added 2**72 keeps a lane from borrowing from the next.
    x = (states ^ reported) + ones * (2**72 - _GOLDEN) - (states << 6) - (states >> 2 & low) & low
    x = ((x ^ x >> 31 ^ x >> 62) & low) * _UNDO_K2 & low
    x = ((x ^ x >> 27 ^ x >> 54) & low) * _UNDO_K1 & low
    return (x ^ x >> 30 ^ x >> 60) & low


class Salted:
    """Hashes a first block under many salts at once."""

    def __init__(self, salt_ids: Sequence[int]) -> None:
        self._lanes = _lanes(len(salt_ids))
        self._mixed = self._lanes.pack([mix64(salt_id) for salt_id in salt_ids])

    def solve(self, tokens: Sequence[int], reported: int) -> tuple[Sequence[int], Sequence[int]]:
        """Return each salt's state after the tokens, and the adapter id that would then give `reported`."""
        lanes, size = self._lanes, len(tokens)
        ones, low = lanes.ones, lanes.low64
        states = (ones * size ^ self._mixed + ones * ((size << 6) + (size >> 2))) & low
        for value in mix32(tokens):
            # What the shift to the right spills into the lane below lands above bit 125, and is masked.
            states = (states ^ ones * value + (states << 6) + (states >> 2)) & low
        return lanes.unpack(states), lanes.unpack(_adapters_between(lanes, states, ones * reported))
