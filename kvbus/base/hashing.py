"""The canonical hash, which identifies a prompt's prefix in the same way for every engine.

A hash covers all the tokens up to a position, together with the prompt's hash scope: its model, LoRA
adapter and cache salt. schemas/README.md specifies it.
"""

import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from blake3 import blake3

from kvbus.base.errors import RefusedError
from kvbus.native import _native

_PRIME = 2**61 - 1
# In characters.
LONGEST_NAME = 4096  # of a model or an adapter
LONGEST_SALT = 65_536
_MOST_CACHED_TEXT = 4 << 20

# A list of integers, or any one-dimensional integer buffer. Python 3.11 has no type for a buffer.
TokenIds: TypeAlias = Sequence[int] | Any


class Media(NamedTuple):
    """An image, or another multimodal item, in a prompt.

    Different images have the same placeholder tokens, so the hash has to cover the item itself.

    Attributes:
        id: The engine's identifier for the item, such as vLLM's `mm_hash`.
        offset: The position of its first placeholder token in the prompt, counted from 0.
    """

    id: str
    offset: int


def check_lengths(model: str, adapter: str | None, salt: str | None) -> None:
    """Raise a ValueError if a name or a salt is over its limit."""
    if max(len(model), len(adapter or "")) > LONGEST_NAME:
        raise RefusedError(f"a model's or adapter's name has over {LONGEST_NAME} characters; shorten it")
    if len(salt or "") > LONGEST_SALT:
        raise RefusedError(f"a cache salt has over {LONGEST_SALT} characters; send a hash of it instead")


class CanonicalHash:
    """The hash under one secret. Strings are hashed here with BLAKE3, and tokens in C++ by `native`.

    `fingerprint` lets a bridge and a consumer check that they have the same secret without revealing it.
    `path` chooses one of the native implementations for a test; the default is the best for this CPU.
    """

    def __init__(self, secret: bytes | str = b"", path: str | None = None) -> None:
        secret = secret.encode() if isinstance(secret, str) else secret
        material = blake3(secret, derive_key_context="kvbus canonical hash 1").digest(128)
        seed, key0, key1 = struct.unpack_from("<3Q", material)
        self._digest_key = material[24:56]
        self.fingerprint = material[56:64].hex()
        self.proof_key = material[64:96]  # signs requests to a bridge
        self.stream_key = material[96:] if secret else b""  # signs what a bridge sends
        # The base of the polynomial, and the two halves of the SipHash key.
        self.keys: tuple[int, int, int] = (2 + seed % (_PRIME - 3), key0, key1)
        self.native = _native.Hasher(*self.keys, path or _native.Hasher.paths()[-1])
        self._cached_text = 0
        self.first_state = lru_cache(4096)(self._first_state)

    def digest(self, *texts: str) -> int:
        hasher = blake3(key=self._digest_key)
        for text in texts:
            if not isinstance(text, str):
                raise TypeError("a model, adapter, salt or media id must be a string")
            data = text.encode(errors="surrogatepass")
            hasher.update(struct.pack("<I", len(data)) + data)
        return int.from_bytes(hasher.digest(8), "little") % _PRIME

    def _first_state(self, model: str, adapter: str | None, salt: str | None) -> int:
        """The hash's state before the first token, which is how the hash scope enters every hash."""
        texts = model, "" if adapter is None else adapter, "" if salt is None else salt
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a model, adapter or salt must be a string")
        check_lengths(*texts)
        # The cache keeps its arguments, so it has to be bounded by their size as well as by their number.
        self._cached_text += sum(map(len, texts))
        if self._cached_text > _MOST_CACHED_TEXT:
            self.first_state.cache_clear()
            self._cached_text = 0
        return self.digest("scope", *texts)

    def marks(self, media: Iterable[Media]) -> list[tuple[int, int]]:
        """Each item's position, and what it adds to the token there."""
        marks: dict[int, int] = {}
        for item in media or ():
            if not 0 <= item.offset < 2**32:
                raise RefusedError("a media offset must be a position in the prompt, counted from 0")
            mark = self.digest("media", item.id)
            if marks.setdefault(int(item.offset), mark) != mark:
                raise RefusedError("two media items start at one offset; give each its own position")
        return list(marks.items())


canonical_hash = lru_cache(16)(CanonicalHash)


def block_hashes(
    tokens: TokenIds,
    block_size: int,
    model: str,
    adapter: str | None = None,
    salt: str | None = None,
    media: Iterable[Media] = (),
    secret: bytes | str = b"",
) -> list[int]:
    """Return the canonical hash of each whole block of a prompt. Each covers the prompt up to its block's end.

    Args:
        tokens: The prompt's token ids, as a list or a one-dimensional integer buffer such as a NumPy array.
        block_size: The tokens in a block. Those after the last whole block are not hashed.
        model: The model's name, as the bridge publishes it.
        adapter: The LoRA adapter's name, if the request uses one.
        salt: The request's cache salt, if it has one.
        media: The prompt's multimodal items.
        secret: The bridge's hash secret, if it has one.

    Raises:
        ValueError: `block_size` is below 1, a token id or a media offset is out of range, two different
            media items have the same offset, or a name is over 4,096 characters or the salt over 65,536.
        TypeError: `tokens` does not hold integers, or a name, salt or media id is not a string.
    """
    if block_size < 1:
        raise ValueError("the block size must be at least 1")
    canonical = canonical_hash(secret)
    state = canonical.first_state(model, adapter, salt)
    packed = canonical.native.block_hashes(tokens, block_size, state, canonical.marks(media))
    return array("Q", packed).tolist()
