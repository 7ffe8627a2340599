"""Encodes messages into MessagePack payloads, and decodes them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec

from kvbus.stream.messages import Message, Snapshot, Update

VERSION = 1
ENTRY_BYTES = 9  # an 8-byte hash and its mark
TOKEN_BYTES = 16  # of a challenge, and of a sender's id

_Token = Annotated[bytes, msgspec.Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]


class _Payload(msgspec.Struct):
    version: int
    messages: list[msgspec.Raw] = []


class Proof(msgspec.Struct):
    """Shows that a payload's one message is from a holder of the hash secret. See proofs.py."""

    challenge: _Token
    sender: _Token
    count: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    signature: bytes


class _ProvenPayload(msgspec.Struct):
    version: int
    messages: Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1, max_length=1)]
    proof: Proof


class UnreadableError(ValueError):
    """A payload that is not this version of the stream."""


_encode = msgspec.msgpack.Encoder().encode
_decode_payload = msgspec.msgpack.Decoder(_Payload).decode
_decode_proven = msgspec.msgpack.Decoder(_ProvenPayload).decode
_decode_message = msgspec.msgpack.Decoder(Message).decode


def encode(messages: Iterable[Message], largest: int) -> Iterator[bytes]:
    """Pack messages, in order, into as few payloads of about `largest` bytes as will hold them."""
    packed: list[msgspec.Raw] = []
    size = 0
    for message in messages:
        data = _encode(message)
        if packed and size + len(data) > largest:
            yield _encode(_Payload(VERSION, packed))
            packed, size = [], 0
        packed.append(msgspec.Raw(data))
        size += len(data)
    if packed:
        yield _encode(_Payload(VERSION, packed))


def encode_one(message: Message) -> bytes:
    return next(encode([message], 0))


def encode_proven(message: Message, prove: Callable[[bytes], Proof]) -> bytes:
    """As `encode_one`, with the proof that `prove` makes from the message's bytes."""
    data = _encode(message)
    return _encode(_ProvenPayload(VERSION, [msgspec.Raw(data)], prove(data)))


def decode_proof(payload: bytes) -> tuple[Proof, bytes] | None:
    """The payload's proof and the bytes of its one message, or None if it has no proof that is well formed."""
    try:
        outer = _decode_proven(payload)
    except (ValueError, RecursionError):
        return None
    return outer.proof, bytes(outer.messages[0])


def decode(payload: bytes) -> list[Message]:
    """Return the payload's messages, leaving out any that are malformed or of an unknown type.

    Skipping a malformed update is safe, because the consumer then sees a gap and fetches a snapshot.

    Raises:
        UnreadableError: The payload is not a kvbus stream, or is of another version.
    """
    try:
        outer = _decode_payload(payload)
    except (ValueError, RecursionError):
        raise UnreadableError(
            "it is not a kvbus stream; give the bridge's address, not an engine's"
        ) from None
    if outer.version != VERSION:
        raise UnreadableError(
            f"its stream has version {outer.version}, not {VERSION}; upgrade the older side"
        )
    messages = []
    for raw in outer.messages:
        try:
            message: Message = _decode_message(raw)
        except (ValueError, RecursionError):
            continue
        if not isinstance(message, Update | Snapshot) or len(message.hashes) == 8 * len(message.marks):
            messages.append(message)
    return messages


def pack_digest(digest: int) -> bytes:
    return digest.to_bytes(8, "little")
