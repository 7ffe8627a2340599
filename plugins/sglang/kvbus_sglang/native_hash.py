"""SGLang's own block hash, from 0.5.6. The tap uses it too, so it needs only the standard library."""

import struct
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import chain, pairwise


def seed(salt: str | None) -> bytes:
    return sha256(b"sglang-cache-salt-v1\0" + salt.encode()).digest() if salt else b""


def digests(
    tokens: Sequence[int], page_size: int, prior: bytes = b"", *, paired: bool = False
) -> Iterator[bytes]:
    """Yield a chained digest for each whole page. With EAGLE each token is `paired` with the next one."""
    if paired:
        tokens, page_size = list(chain.from_iterable(pairwise(tokens))), 2 * page_size
    for start in range(0, len(tokens) - page_size + 1, page_size):
        page = tokens[start : start + page_size]
        try:
            body = struct.pack(f"<{page_size}I", *page)
        except struct.error:
            body = struct.pack(f"<B{page_size}Q", 0xFF, *page)
        prior = sha256(prior + body).digest()
        yield prior


def namespace(extra_key: str | None, salt: str | None) -> bytes | None:
    if extra_key is None and salt is None:
        return None
    parts = b"".join(
        b"\0" if part is None else b"\1" + len(part.encode()).to_bytes(8, "little") + part.encode()
        for part in (extra_key, salt)
    )
    return sha256(b"sglang-kv-event-namespace-v1" + parts).digest()


def on_the_wire(chained: Iterable[bytes], space: bytes | None = None) -> list[int]:
    """Return the hashes that events give to pages with these digests, in the namespace `space` if any."""
    if space:
        chained = [sha256(space + digest[:8]).digest() for digest in chained]
    return _first_words(b"".join(chained))


def from_hex(chained: Iterable[str]) -> list[int]:
    """Return the events' hashes for the hexadecimal digests that a tree node keeps."""
    return _first_words(bytes.fromhex("".join(chained)))


def _first_words(joined: bytes) -> list[int]:
    """Return the first 8 bytes of each 32-byte digest, as a big-endian signed integer."""
    hashes = array("q", joined)[::4]
    if sys.byteorder == "little":
        hashes.byteswap()
    return hashes.tolist()
