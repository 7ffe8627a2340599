"""Decodes vLLM's events into one form. They are maps from 0.24 on, and arrays of varying length before."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import msgspec
from msgspec import Raw
from msgspec.msgpack import Ext

from kvbus.plugin import Batch, Tokens, unpack_hashes

_WORTH_PACKING = 512  # bytes of a message, from which its tokens and hashes are worth reading natively
_LONG_ARRAY = b"\xdd"  # in MessagePack, before a length of four bytes
FULL = frozenset({"full_attention", "mla_attention", "sink_full_attention"})  # kinds of cache group

Hash: TypeAlias = int | bytes
_BlockSize: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**24)]


class _WithHashes(msgspec.Struct, gc=False):
    if TYPE_CHECKING:
        block_hashes: Sequence[Hash]
    else:
        block_hashes: list[Hash] | Ext  # an Ext holds packed hashes, and is replaced at once

    def __post_init__(self) -> None:
        if isinstance(self.block_hashes, Ext):
            self.block_hashes = unpack_hashes(self.block_hashes)


class Stored(_WithHashes, tag="BlockStored"):
    parent_block_hash: Hash | None  # it has no default, since None means that a prompt starts here
    token_ids: Raw
    block_size: _BlockSize
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[Any] | None = None  # may be empty if no block has any
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    lookahead_token_ids: list[list[int]] | None = None
    block_mm_infos: list[Any] | None = None  # from publishers other than vLLM's own


class Removed(_WithHashes, tag="BlockRemoved"):
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None


class Cleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


class Skipped(msgspec.Struct):
    """An unknown kind of event, or a store that cannot be read."""

    was_store: bool


class Lost(msgspec.Struct):
    """An event that cannot be read, and that may have been a removal."""


class ArrayRelease(msgspec.Struct):
    """Says that a batch's stores were arrays, so the release is before 0.24. Without extra keys, it is before 0.17."""

    has_extra_keys: bool


Event: TypeAlias = Stored | Removed | Cleared | Skipped | Lost | ArrayRelease


class _ArrayStored(msgspec.Struct, tag="BlockStored", array_like=True, gc=False):
    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: Raw
    block_size: _BlockSize
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    # Publishers differ in the order of the rest, so these are told apart by type.
    tail0: Any = msgspec.UNSET
    tail1: Any = None
    tail2: Any = None
    tail3: Any = None
    tail4: Any = None


class _ArrayRemoved(msgspec.Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: list[Hash]
    medium: str | None = None
    tail0: Any = None
    tail1: Any = None


class _ArrayCleared(msgspec.Struct, tag="AllBlocksCleared", array_like=True):
    pass


class _MapKind(msgspec.Struct):
    type: str


class _ArrayKind(msgspec.Struct, array_like=True):
    type: str


_MapEvent: TypeAlias = Stored | Removed | Cleared
_ArrayEvent: TypeAlias = _ArrayStored | _ArrayRemoved | _ArrayCleared


def _batch_of(event: Any) -> Any:
    fields = [("ts", Any), ("events", list[event]), ("rank", int | None, None)]
    return msgspec.defstruct("Batch", fields, array_like=True, gc=False)  # type: ignore[arg-type]


_map_batch, _array_batch, _raw_batch = (
    msgspec.msgpack.Decoder(_batch_of(event)) for event in (_MapEvent, _ArrayEvent, Raw)
)
_map_batches = msgspec.msgpack.Decoder(list[_batch_of(_MapEvent)])  # type: ignore[misc]
_as_map = msgspec.msgpack.Decoder(_MapKind), msgspec.msgpack.Decoder(_MapEvent)
_as_array = msgspec.msgpack.Decoder(_ArrayKind), msgspec.msgpack.Decoder(_ArrayEvent)


def decode(payload: bytes) -> Batch:
    """Decode the batch in one pass. If that fails, go event by event, so that a bad one spoils no other."""
    if len(payload) > _WORTH_PACKING:
        payload = _packed(payload)
    try:
        batch = _map_batch.decode(payload)
        return Batch(batch.events, batch.rank, timestamp=batch.ts)
    except ValueError:
        pass
    try:
        batch = _array_batch.decode(payload)
        decoded = batch.events
    except ValueError:
        batch = _raw_batch.decode(payload)
        decoded = [_decode_event(raw) for raw in batch.events]
    events: list[Event] = [_in_map_form(event) for event in decoded]
    if stores := [event for event in decoded if type(event) is _ArrayStored]:
        events.insert(0, ArrayRelease(any(store.tail0 is not msgspec.UNSET for store in stores)))
    return Batch(events, batch.rank, timestamp=batch.ts)


def decode_run(payloads: Sequence[bytes]) -> list[Batch] | None:
    """Decode several batches in one pass, or return None unless they are all well formed and have maps."""
    packed = [_packed(payload) if len(payload) > _WORTH_PACKING else payload for payload in payloads]
    try:
        batches = _map_batches.decode(b"".join([_LONG_ARRAY, len(packed).to_bytes(4), *packed]))
    except ValueError:
        return None
    events = [event for batch in batches for event in batch.events]
    if len({batch.rank for batch in batches}) == 1 and _stand_alone(events):
        return [Batch(events, batches[0].rank, timestamp=batches[-1].ts)]
    return [Batch(batch.events, batch.rank, timestamp=batch.ts) for batch in batches]


def _stand_alone(events: list[Any]) -> bool:
    """Whether it makes no difference which of these share a batch. It does for window, Mamba and offloaded blocks."""
    for event in events:
        if type(event) is Cleared or event.medium != "GPU" or event.locality:
            return False
        if type(event) is Stored and (kind := event.kv_cache_spec_kind) not in FULL and kind is not None:
            return False
    return True


def _packed(payload: bytes) -> bytes:
    return Tokens.pack_msgpack(
        payload, "token_ids", hashes="block_hashes", nils="extra_keys", removal="BlockRemoved"
    )


def _decode_event(raw: Raw) -> Any:
    for kind_decoder, event_decoder in (_as_map, _as_array):
        try:
            kind = kind_decoder.decode(raw).type
        except ValueError:
            continue
        try:
            return event_decoder.decode(raw)
        except ValueError:
            return Lost() if kind in ("BlockRemoved", "AllBlocksCleared") else Skipped(kind == "BlockStored")
    return Lost()


def _in_map_form(event: Any) -> Event:
    kind = type(event)
    if kind is _ArrayRemoved:
        group = event.tail0 if type(event.tail0) is int else event.tail1 if type(event.tail1) is int else None
        return Removed(event.block_hashes, event.medium, group)
    if kind is _ArrayStored:
        return _stored_from_array(event)
    return Cleared() if kind is _ArrayCleared else event


def _stored_from_array(event: _ArrayStored) -> Stored:
    *head, tail0, tail1, tail2, tail3, tail4 = msgspec.structs.astuple(event)
    stored = Stored(*head)
    for field in (tail0, tail1, tail2, tail3, tail4):
        if type(field) is int:
            if stored.group_idx is None and stored.kv_cache_spec_kind is None:
                stored.group_idx = field
            elif stored.kv_cache_spec_sliding_window is None:
                stored.kv_cache_spec_sliding_window = field
        elif type(field) is str:
            stored.kv_cache_spec_kind = stored.kv_cache_spec_kind or field
        elif type(field) is list:
            if dict in map(type, field):
                stored.block_mm_infos = field
            elif not any(stored.extra_keys or ()):
                stored.extra_keys = field
    return stored
