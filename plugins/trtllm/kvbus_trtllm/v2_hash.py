"""V2's chain of SHA-256 keys, which `v2_sha256` sends whole and `v2_sha256_64` cuts to 8 bytes."""

import struct
from collections.abc import Iterator, Sequence
from hashlib import sha256


def root(adapter_id: int | None, salt_id: int | None) -> bytes:
    mask = (adapter_id is not None) | (salt_id is not None) << 1
    ids = (number.to_bytes(8, "little") for number in (adapter_id, salt_id) if number is not None)
    return sha256(bytes([mask]) + b"".join(ids)).digest()


def pack(tokens: Sequence[int], width: int) -> bytes:
    return struct.pack(f"<{len(tokens)}{'I' if width == 4 else 'Q'}", *tokens)


def keys(start: bytes, tokens: Sequence[int | str], block_size: int, width: int) -> Iterator[bytes]:
    """Yield each block's key, chained from `start`. A token that is a string is a media item's digest."""
    key = start
    for at in range(0, len(tokens), block_size):
        block = tokens[at : at + block_size]
        parts = (bytes.fromhex(token) if isinstance(token, str) else pack([token], width) for token in block)
        yield (key := sha256(key + b"".join(parts)).digest())


def shorten(key: bytes) -> int:
    return int.from_bytes(key[:8])
