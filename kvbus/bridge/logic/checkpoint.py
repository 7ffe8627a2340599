"""What a checkpoint holds, and its bytes: a magic word, a version, a BLAKE3 checksum and MessagePack."""

from typing import Annotated, Any

import msgspec
from blake3 import blake3

from kvbus.plugin.ledger import SavedLedger

VERSION = 1
_MAGIC = b"kvbus checkpoint"
_HEAD = len(_MAGIC) + 4 + 32

_U32 = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class SavedRank(msgspec.Struct):
    rank: int | None  # None until a batch has named it
    last: tuple[Annotated[int, msgspec.Meta(ge=0)], _U32] | None  # the last batch's number and fingerprint
    ledger: SavedLedger
    translator: Any


class Owner(msgspec.Struct, frozen=True):
    """A checkpoint that differs in any of these is another's."""

    worker: str
    engine: str
    model: str
    secret: str  # its fingerprint


class Checkpoint(msgspec.Struct):
    """The workers of one source."""

    owner: Owner
    options: str  # a digest of them
    ranks: list[SavedRank]


def encode(checkpoint: Checkpoint) -> list[bytes]:
    """In parts, as the body may be large."""
    return seal(msgspec.msgpack.encode(checkpoint))


def seal(body: bytes) -> list[bytes]:
    return [_MAGIC + VERSION.to_bytes(4, "little") + blake3(body).digest(), body]


def decode(data: bytes) -> Checkpoint:
    """Raises ValueError with the cause, as the end of a sentence about the file."""
    if not data.startswith(_MAGIC) or len(data) < _HEAD:
        raise ValueError("is not a kvbus checkpoint")
    if (version := int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 4], "little")) != VERSION:
        raise ValueError(f"has format version {version}, which this kvbus cannot read")
    body = memoryview(data)[_HEAD:]
    if blake3(body).digest() != data[_HEAD - 32 : _HEAD]:
        raise ValueError("is damaged")
    try:
        return msgspec.msgpack.decode(body, type=Checkpoint)
    except (ValueError, TypeError, RecursionError):
        raise ValueError("is damaged") from None


def digest_of(options: msgspec.Struct) -> str:
    return blake3(msgspec.msgpack.encode(options, order="deterministic")).hexdigest(16)
