"""Decodes SGLang's events. They are maps from 0.5.20 and arrays before that, and both decode to one form."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import msgspec
from msgspec import UNSET, Raw, UnsetType
from msgspec.msgpack import Ext

from kvbus.plugin import Batch, Tokens, unpack_hashes

_WORTH_PACKING = 512  # bytes of a message, from which its tokens and hashes are worth reading natively


class PoolChanges(msgspec.Struct, gc=False):
    """The pages that gained and lost a copy of their window KV, or of their state checkpoint, in one batch."""

    kind: str  # "window" or "state"
    live: list[int] = []
    dead: list[int] = []
    host_live: list[int] = []
    host_dead: list[int] = []


class Report(msgspec.Struct, gc=False):
    """What the tap adds to each batch, inside a removal of no blocks. See `tap.report_event`."""

    window: Annotated[int, msgspec.Meta(ge=0)] = 0  # in tokens
    page: Annotated[int, msgspec.Meta(ge=1)] = 1
    live: list[int] = []  # the pages that gained a copy of their window KV
    dead: list[int] = []  # the pages that lost one
    # If the tap writes the engine's events too, this has each scoped prompt's first page, adapter and salt.
    scopes: list[tuple[int, str | None, str | None]] | None = None
    keyed: bool = False  # a prompt was stored under an `extra_key` that its events hide
    # With recurrent state or HiCache, this replaces `live` and `dead`, and an `off` beside it means nothing.
    pools: list[PoolChanges] | None = None
    off: str | None = None  # why the tap has stopped


class _WithHashes(msgspec.Struct, gc=False):
    if TYPE_CHECKING:
        block_hashes: Sequence[int]
    else:
        block_hashes: list[int] | Ext  # an Ext holds packed hashes, and is replaced at once

    def __post_init__(self) -> None:
        if isinstance(self.block_hashes, Ext):
            self.block_hashes = unpack_hashes(self.block_hashes)


class Stored(_WithHashes, tag="BlockStored"):
    parent_block_hash: int | None  # required, so that a missing field is not read as the start of a prompt
    token_ids: Raw
    block_size: int
    medium: str | None = None
    cache_salt: str | None = None
    lora_name: str | None = None
    request_cache_salt: str | UnsetType | None = UNSET
    ownership: str | None = None


class Removed(_WithHashes, tag="BlockRemoved"):
    medium: str | None = None
    ownership: str | None = None
    kvbus: Report | None = None


class Cleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


class Skipped(msgspec.Struct):
    """An unknown kind of event, or a store that cannot be read."""

    was_store: bool


class Lost(msgspec.Struct):
    """An event that cannot be read, and that may have been a removal."""


Event: TypeAlias = Stored | Removed | Cleared | Skipped | Lost


class Events(msgspec.Struct, gc=False):
    """One batch: the engine's own events, and the tap's report if it has one."""

    engine_events: list[Event]
    report: Report | None
    arrays: bool  # whether the events were arrays, which means a release before 0.5.20


class _Metadata(msgspec.Struct, gc=False):
    cache_salt: str | None = None


class _ArrayStored(msgspec.Struct, tag="BlockStored", array_like=True, gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: Raw
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    metadata: _Metadata | None = None


class _ArrayRemoved(msgspec.Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: list[int]
    medium: str | None = None
    spare0: Any = None
    spare1: Any = None
    spare2: Any = None
    spare3: Any = None
    spare4: Any = None
    kvbus: Report | None = None


class _ArrayCleared(msgspec.Struct, tag="AllBlocksCleared", array_like=True):
    pass


class _Batch(msgspec.Struct, array_like=True, gc=False):
    ts: Any
    events: list[Raw]
    rank: int | None = None


class _MapBatch(_Batch):
    events: list[Stored | Removed | Cleared]  # type: ignore[assignment]


class _ArrayBatch(_Batch):
    events: list[_ArrayStored | _ArrayRemoved | _ArrayCleared]  # type: ignore[assignment]


_maps, _arrays, _raws = (msgspec.msgpack.Decoder(kind) for kind in (_MapBatch, _ArrayBatch, _Batch))
_ONE_EVENT = b"\x92\x00\x91"  # the MessagePack that precedes the event in a batch of one


def decode(payload: bytes) -> Batch:
    """Decode a batch in one pass. If that fails, decode each event alone, so a bad one spoils no other."""
    if len(payload) > _WORTH_PACKING:
        payload = Tokens.pack_msgpack(payload, "token_ids", hashes="block_hashes")
    try:
        events, batch, arrays = _decode_batch(payload)
    except ValueError:
        batch = _raws.decode(payload)
        singles = [_decode_event(raw) for raw in batch.events]
        events, arrays = [event for event, _ in singles], any(a for _, a in singles)
    last = events[-1] if events else None
    report = last.kvbus if type(last) is Removed else None
    return Batch(Events(events, report, arrays), batch.rank, timestamp=batch.ts)


def _decode_batch(payload: bytes) -> tuple[list[Event], _Batch, bool]:
    batch: Any
    try:
        batch = _maps.decode(payload)
        return batch.events, batch, False
    except ValueError:
        batch = _arrays.decode(payload)
        return _in_map_form(batch.events), batch, True


def _decode_event(raw: Raw) -> tuple[Event, bool]:
    try:
        (event,), _, array = _decode_batch(_ONE_EVENT + bytes(raw))
        return event, array
    except ValueError:
        pass
    match msgspec.msgpack.decode(raw):
        case {"type": str(kind)} | [str(kind), *_] if kind not in ("BlockRemoved", "AllBlocksCleared"):
            return Skipped(kind == "BlockStored"), False
    return Lost(), False


def _in_map_form(decoded: list[Any]) -> list[Event]:
    """Convert array events. Up to 0.5.17 each page is an event, so runs are joined to keep them cheap."""
    events: list[Event] = []
    run: list[_ArrayStored] = []
    for event in decoded:
        kind = type(event)
        if run and not (kind is _ArrayStored and _follows(event, run[-1])):
            events += _joined(run)
            run = []
        if kind is _ArrayStored:
            run.append(event)
        elif kind is _ArrayRemoved:
            events.append(Removed(event.block_hashes, event.medium, kvbus=event.kvbus))
        else:
            events.append(Cleared())
    return events + _joined(run) if run else events


def _follows(event: _ArrayStored, last: _ArrayStored) -> bool:
    return (
        len(event.block_hashes) == 1
        and last.block_hashes == [event.parent_block_hash]
        and event.block_size == last.block_size
        and event.medium == last.medium
    )


def _joined(run: list[_ArrayStored]) -> list[Stored]:
    first, size = run[0], run[0].block_size
    if len(run) > 1 and 0 < size < 1 << 16:
        head = bytes([0x90 + size]) if size < 16 else b"\xdc" + size.to_bytes(2)
        pages = [bytes(event.token_ids) for event in run]
        hashes = [event.block_hashes[0] for event in run]
        if all(page.startswith(head) for page in pages) and len(set(hashes)) == len(hashes):
            tokens = b"\xdd" + (size * len(run)).to_bytes(4) + b"".join(page[len(head) :] for page in pages)
            run = [msgspec.structs.replace(first, block_hashes=hashes, token_ids=Raw(tokens))]
    return [
        Stored(
            *(event.block_hashes, event.parent_block_hash, event.token_ids, event.block_size, event.medium),
            cache_salt=event.metadata.cache_salt if event.metadata else None,
        )
        for event in run
    ]
