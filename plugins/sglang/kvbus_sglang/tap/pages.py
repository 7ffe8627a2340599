import sys
from array import array
from collections.abc import Sequence


def from_hex(digests: Sequence[str]) -> list[int]:
    """The hashes that events carry, from the SHA-256 digests that a tree node keeps."""
    hashes = array("q", bytes.fromhex("".join(digests)))[::4]
    if sys.byteorder == "little":
        hashes.byteswap()
    return hashes.tolist()
