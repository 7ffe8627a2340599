"""What a checkpoint holds, and its bytes: a magic word, a version, a BLAKE3 checksum and MessagePack."""

import os
from typing import Annotated, Any, TypeAlias

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from kvbus.bridge.events.profile import Profile
from kvbus.bridge.events.resets import BatchId, SavedResets
from kvbus.plugin.ledger import SavedLedger

VERSION = 1
_MAGIC = b"kvbus checkpoint"
_HEADER_BYTES = len(_MAGIC) + 4 + 32
_BIN32 = b"\xc6"  # how MessagePack starts a byte string with a 4-byte length


Part: TypeAlias = bytes | memoryview
Timestamp: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]  # microseconds since 1970


class SavedRank(msgspec.Struct):
    rank: int | None  # None until a batch has named it
    last: BatchId | None
    ledger: SavedLedger
    translator: Any  # what the plugin's `Translator.save` returned
    resets: SavedResets = SavedResets()
    drained: bool = False


class Owner(msgspec.Struct, frozen=True):
    """Whom a checkpoint was made for. It is used only if all of these still match."""

    worker: str
    engine: str
    model: str
    secret: str  # the fingerprint of the hash secret


class Checkpoint(msgspec.Struct):
    """The saved state of the workers of one source. Its field names are part of the file format."""

    owner: Owner
    options: str  # a digest of the plugin's options
    ranks: list[SavedRank]
    commanded_at: Timestamp = 0


def encode(checkpoint: Checkpoint) -> list[Part]:
    """The file's content, in parts.

    The encoder would hold the GIL while it copied each ledger's hundreds of megabytes. So it is given a
    placeholder for them, and they become parts of their own.
    """
    placeholder = os.urandom(16)
    ranks = [
        replace(rank, ledger=replace(rank.ledger, native=memoryview(placeholder)))
        for rank in checkpoint.ranks
    ]
    first, *rest = msgspec.msgpack.encode(replace(checkpoint, ranks=ranks)).split(
        msgspec.msgpack.encode(placeholder)
    )
    body: list[Part] = [first]
    for rank, after in zip(checkpoint.ranks, rest, strict=True):
        body += [_BIN32 + len(rank.ledger.native).to_bytes(4), rank.ledger.native, after]
    return with_header(*body)


def with_header(*body: Part) -> list[Part]:
    checksum = blake3()
    for part in body:
        checksum.update(part)
    return [_MAGIC + VERSION.to_bytes(4, "little") + checksum.digest(), *body]


def decode(data: bytes) -> Checkpoint:
    """Read a file's content.

    Raises:
        ValueError: It cannot be used. The text, such as "is damaged", is logged after the file's name.
    """
    if not data.startswith(_MAGIC) or len(data) < _HEADER_BYTES:
        raise ValueError("is not a kvbus checkpoint")
    if (version := int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 4], "little")) != VERSION:
        raise ValueError(f"has format version {version}, which this kvbus cannot read")
    body = memoryview(data)[_HEADER_BYTES:]
    if blake3(body).digest() != data[_HEADER_BYTES - 32 : _HEADER_BYTES]:
        raise ValueError("is damaged")
    try:
        return msgspec.msgpack.decode(body, type=Checkpoint)
    except (ValueError, TypeError, RecursionError):
        raise ValueError("is damaged") from None


def digest_of(profile: Profile) -> str:
    """A digest of the options that a checkpoint depends on."""
    encoded = msgspec.msgpack.encode(profile.options, order="deterministic")
    if ignored := profile.engine.checkpoint_ignores:
        fields = msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
        encoded = msgspec.msgpack.encode({key: value for key, value in fields.items() if key not in ignored})
    return blake3(encoded).hexdigest(16)
