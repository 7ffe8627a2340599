"""TensorRT-LLM's events: a JSON array from a poll, or a MessagePack batch from V2's ZMQ stream."""

from typing import Any, TypeAlias

import msgspec
from msgspec import Raw

from kvbus.plugin import Batch

Hash: TypeAlias = int | str


class MediaKey(msgspec.Struct, gc=False):
    hash: str | None = None
    start_offset: int | None = None  # how many of the item's tokens come before this block


class StoredBlock(msgspec.Struct, gc=False):
    block_hash: Hash
    tokens: Raw
    cache_salt: str | None = None
    cache_level: int = 0
    mm_keys: tuple[MediaKey, ...] | None = None


class Created(msgspec.Struct, tag="created", gc=False):
    num_blocks_per_cache_level: list[int]


class Stored(msgspec.Struct, tag="stored", gc=False):
    parent_hash: Hash | None  # no default, or a missing field would mean the start of a prompt
    blocks: list[StoredBlock]


class Removed(msgspec.Struct, tag="removed", gc=False):
    block_hashes: list[Hash]


class _Change(msgspec.Struct, gc=False):
    new_value: int


class Updated(msgspec.Struct, tag="updated", gc=False):
    block_hash: Hash
    cache_level: _Change | None = None


class Unreadable(msgspec.Struct):
    """An event of an unknown type, or a malformed one."""

    type: Any = None


class _Envelope(msgspec.Struct, gc=False, kw_only=True):
    """The fields that every polled event has. Only the V2 manager sends `layer_group_id`."""

    event_id: int
    window_size: int | None = None
    hash_algo: str | None = None
    layer_group_id: int | None = None
    layer_group_kind: Any = None
    attention_dp_rank: int | None = None


class Event(_Envelope, gc=False, kw_only=True):
    data: Created | Stored | Removed | Updated


class _RawEvent(_Envelope, gc=False, kw_only=True):
    data: Raw


class StreamStored(msgspec.Struct, tag="BlockStored", gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: Raw
    block_size: int


class StreamRemoved(msgspec.Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[int]


class StreamCleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


class _StreamBatch(msgspec.Struct, array_like=True, gc=False):
    ts: Any
    events: list[Raw]
    rank: int | None = None


StreamEvent: TypeAlias = StreamStored | StreamRemoved | StreamCleared | Unreadable

_events = msgspec.json.Decoder(list[Event | None])
_raw_events = msgspec.json.Decoder(list[_RawEvent | None])
_data = msgspec.json.Decoder(Created | Stored | Removed | Updated)
_stream_batch = msgspec.msgpack.Decoder(_StreamBatch)
_stream_event = msgspec.msgpack.Decoder(StreamStored | StreamRemoved | StreamCleared)


def decode(payload: bytes) -> list[Batch]:
    """Each polled event has its own sequence number, so each becomes a batch."""
    if payload[:1] >= b"\x80":  # a MessagePack array
        batch = _stream_batch.decode(payload)
        return [Batch([_from_stream(raw) for raw in batch.events], batch.rank, timestamp=batch.ts)]
    try:
        events = _events.decode(payload)
    except msgspec.ValidationError:  # decode them one by one, so that only the bad event is lost
        events = [_from_poll(event) for event in _raw_events.decode(payload) if event]
    # Older engines put a null in the list. It has no number, so if it replaced an event, a gap follows.
    return [Batch(event, event.attention_dp_rank, event.event_id) for event in events if event]


def _from_poll(event: _RawEvent) -> Event:
    try:
        data = _data.decode(event.data)
    except msgspec.ValidationError:
        data = _unreadable(msgspec.json, event.data)
    return Event(**msgspec.structs.asdict(event) | {"data": data})


def _from_stream(raw: Raw) -> StreamEvent:
    try:
        event: StreamEvent = _stream_event.decode(raw)
    except msgspec.ValidationError:
        return _unreadable(msgspec.msgpack, raw)
    return event


def _unreadable(codec: Any, raw: Raw) -> Unreadable:
    fields = codec.decode(raw)
    return Unreadable(fields.get("type") if isinstance(fields, dict) else None)
