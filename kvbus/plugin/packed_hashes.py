"""Reads the block hashes that `Tokens.pack_msgpack` has packed."""

from collections.abc import Sequence

from msgspec.msgpack import Ext


def unpack_hashes(packed: Ext) -> Sequence[int]:
    """Return the hashes as a sequence that a ledger reads in one step, with no Python integer for each.

    Raises:
        ValueError: The extension is not packed hashes, so it came from the engine.
    """
    data = memoryview(packed.data)
    if packed.code not in (ord("Q"), ord("q")) or len(data) % 8:
        raise ValueError("the block hashes are not a list")
    return data.cast("Q") if packed.code == ord("Q") else data.cast("q")
