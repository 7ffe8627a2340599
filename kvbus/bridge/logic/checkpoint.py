"""What a checkpoint holds, and its bytes: a magic word, a version, a BLAKE3 checksum and MessagePack."""

from typing import Annotated, Any

import msgspec
from blake3 import blake3

from kvbus.bridge.logic.worker import Profile
from kvbus.plugin.ledger import SavedLedger

VERSION = 1
_MAGIC = b"kvbus checkpoint"
_HEADER_BYTES = len(_MAGIC) + 4 + 32

_U32 = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class SavedRank(msgspec.Struct):
    rank: int | None  # None until a batch has named it
    last: tuple[Annotated[int, msgspec.Meta(ge=0)], _U32] | None  # the last batch's number and fingerprint
    ledger: SavedLedger
    translator: Any  # what the plugin's `Translator.save` returned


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


def encode(checkpoint: Checkpoint) -> list[bytes]:
    """The file's content, in parts so that a large body need not be copied."""
    return with_header(msgspec.msgpack.encode(checkpoint))


def with_header(body: bytes) -> list[bytes]:
    return [_MAGIC + VERSION.to_bytes(4, "little") + blake3(body).digest(), body]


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
