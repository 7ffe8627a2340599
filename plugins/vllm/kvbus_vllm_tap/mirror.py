"""The tap's own record of what each tier holds. It makes the events for live batches, and snapshots.

A block is known by vLLM's key for it, which is its hash followed by its group's number. The bridge keeps the name
of every block that is held and of its ancestors, and may forget any other. So the events for a store name the blocks
from the nearest ancestor that is held, which is nearly always the block just before.

This module does no I/O, and knows nothing of threads.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from kvbus_vllm_tap.messages import HASH_BYTES, Begun, Cleared, Event, Evicted, Held, Rules, TierName, Unnamed
from kvbus_vllm_tap.prompts import Context, Prompts, Segment, context_of

_GROUP_BYTES = 4
_SHORT_HASH = slice(-_GROUP_BYTES - HASH_BYTES, -_GROUP_BYTES)
_BLOCKS_IN_A_STEP = 1024  # of a snapshot
_EVENTS_IN_A_PART = 128


class _Progress(msgspec.Struct, gc=False):
    """The last block that a request has stored. It is kept on the request."""

    key: bytes
    position: int
    segment: Segment
    context: Context


class Mirror:
    """`is_read` says whether anyone wants `events`. If not, only the record is kept."""

    def __init__(self, rules: Rules) -> None:
        self.events: list[Event] = []
        self.is_read = False
        self.gpu: dict[bytes, Segment] = {}
        self._held: dict[TierName, dict[bytes, Segment]] = {"gpu": self.gpu, "cpu": {}, "disk": {}}
        self._rules = rules
        self._prompts = Prompts(rules.hash_size, rules.lookahead)
        self._suffixes = [group.number.to_bytes(_GROUP_BYTES, "big") for group in rules.groups]
        self._hashes_per_block = {group.number: group.block_size // rules.hash_size for group in rules.groups}
        self._blocks_per_chunk = max((each.blocks_per_chunk for each in rules.connectors), default=1)
        self._state_groups = {group.number for group in rules.groups if group.kind == "mamba"}
        self._adapter_paths: dict[str, str] = {}
        self._has_unnamed = False

    def store_on_gpu(self, request: Any, group: int, start: int, blocks: Sequence[tuple[bytes, int]]) -> None:
        """A request has cached these blocks, each given by its key and the position of its end, all after `start`."""
        last_key, end = blocks[-1]
        known, known_to, context = self._nearest_held(request, start)
        if known and known_to >= end:
            last = known.back_to(end)
        else:
            last = self._prompts.extend(known, known_to, end, request, context)
            request.kvbus_progress = _Progress(last_key, end, last, context)
        segment = last
        held = self.gpu
        for key, position in reversed(blocks):
            if segment.start >= position:
                segment = segment.back_to(position)
            held[key] = segment
        if self.is_read and self._is_current(context):
            self.events += self._prompts.names(last, known_to, end)
            self.events.append(Held("gpu", group, b"".join([key[_SHORT_HASH] for key, _ in blocks])))

    def store_next_on_gpu(self, request: Any, group: int, key: bytes, end: int) -> bool:
        """A shortcut for `store_on_gpu` of one block that goes on from the request's last, as most do in decoding.

        Return False, having done nothing, if this is not such a block.
        """
        last: _Progress | None = getattr(request, "kvbus_progress", None)
        if not (
            last
            and last.position == end - 1
            and last.key in self.gpu
            and last.key.startswith(request.block_hashes[end - 2])
        ):
            return False
        short_hash = key[_SHORT_HASH]
        if not (named := self._prompts.append(last.segment, end, short_hash, request, last.context)):
            return False
        last.key = key
        last.position = end
        self.gpu[key] = last.segment
        if self.is_read and self._is_current(last.context):
            self.events += named, Held("gpu", group, short_hash)
        return True

    def segment_for(self, request: Any, end: int) -> Segment:
        """The segment in which a request's prefix ends, for a block that an offload tier is about to store."""
        known, known_to, context = self._nearest_held(request, end)
        if known and known_to >= end:
            return known.back_to(end)
        # A request offloads many blocks in a row, and they should share their segments.
        last: _Progress | None = getattr(request, "kvbus_offloaded", None)
        if last and last.position > known_to and _is_still_true(last, request):
            if last.position >= end:
                return last.segment.back_to(end)
            known, known_to, context = last.segment, last.position, last.context
        segment = self._prompts.extend(known, known_to, end, request, context)
        key = request.block_hashes[end - 1] + self._suffixes[0]
        request.kvbus_offloaded = _Progress(key, end, segment, context)
        return segment

    def store_off_gpu(self, tier: TierName, blocks: Iterable[tuple[bytes, Segment | None]]) -> None:
        """An offload tier has stored these chunks, each given by the key of its last block and by its segment."""
        named: dict[Segment, int] = {}
        for key, segment in blocks:
            if key in self._held[tier]:
                continue
            if segment is None:
                self.events += [] if self._has_unnamed else [Unnamed()]
                self._has_unnamed = True
                continue
            self._held[tier][key] = segment
            if self.is_read and self._is_current(segment.context):
                if not any(key[:-_GROUP_BYTES] + suffix in self.gpu for suffix in self._suffixes):
                    end = segment.position_of(key[_SHORT_HASH])
                    self.events += self._prompts.missing_names(segment, end, named)
                self.events.append(Held(tier, _group_of(key), self._hashes_of(tier, key, segment)))

    def evict(self, tier: TierName, keys: Iterable[bytes]) -> None:
        """The last copy of each of these has left the tier."""
        held = self._held[tier]
        gone = [(key, segment) for key in keys if (segment := held.pop(key, None))]
        if self.is_read and tier == "gpu" and len(self._suffixes) == 1:  # the usual case, made quick
            hashes = b"".join([key[_SHORT_HASH] for key, _ in gone])
            self.events += [Evicted(tier, self._rules.groups[0].number, hashes)] if hashes else []
        elif self.is_read:
            self.events += [Evicted(tier, *each) for each in self._by_group(tier, gone)]

    def clear(self, tier: TierName) -> None:
        self._held[tier].clear()
        self.events.append(Cleared(tier))

    def forget(self) -> None:
        """Free the memory, as the tap has stopped."""
        for held in self._held.values():
            held.clear()
        self.events = []

    def load_adapter(self, name: str, path: str) -> bool:
        """From now on only the blocks from this path can be hit. Return whether the adapter had another before."""
        earlier = self._adapter_paths.get(name, path)
        self._adapter_paths[name] = path
        return earlier != path

    def snapshot(self, now: float) -> Iterator[list[Event]]:
        """Capture what is held now. The iterator gives its events in small parts, some of them empty.

        Only references are copied here. The iterator is safe to run in another thread while this record changes.
        """
        tiers = [(tier, list(held), list(held.values())) for tier, held in self._held.items()]
        begun = Begun(self._rules, now)
        return self._describe([begun, Unnamed()] if self._has_unnamed else [begun], tiers)

    def _describe(
        self, first: list[Event], tiers: list[tuple[TierName, list[bytes], list[Segment]]]
    ) -> Iterator[list[Event]]:
        yield first
        named: dict[Segment, int] = {}
        for tier, keys, segments in tiers:
            while keys:
                blocks = list(zip(keys[-_BLOCKS_IN_A_STEP:], segments[-_BLOCKS_IN_A_STEP:], strict=True))
                del keys[-_BLOCKS_IN_A_STEP:], segments[-_BLOCKS_IN_A_STEP:]
                yield from self._describe_blocks(tier, blocks, named)

    def _describe_blocks(
        self, tier: TierName, blocks: list[tuple[bytes, Segment]], named: dict[Segment, int]
    ) -> Iterator[list[Event]]:
        by_segment: dict[Segment, list[tuple[bytes, Segment]]] = {}
        for block in blocks:
            by_segment.setdefault(block[1], []).append(block)
        events: list[Event] = []
        for segment, own in by_segment.items():
            if not self._is_current(segment.context):
                continue
            end = max(segment.position_of(key[_SHORT_HASH]) for key, _ in own)
            for event in self._prompts.missing_names(segment, end, named):
                events.append(event)
                if len(events) >= _EVENTS_IN_A_PART:
                    yield events
                    events = []
            events += [Held(tier, *each) for each in self._by_group(tier, own)]
        yield events

    def _nearest_held(self, request: Any, start: int) -> tuple[Segment | None, int, Context]:
        """The segment and position of one of the request's blocks that the GPU holds, and the request's context.

        That is the last one that it stored, or else the last of its hit, which ends at `start` or before.
        """
        last: _Progress | None = getattr(request, "kvbus_progress", None)
        if last and last.key in self.gpu and _is_still_true(last, request):
            return last.segment, last.position, last.context
        context = context_of(request)
        for position in range(start, 0, -1):
            for suffix in self._suffixes:
                if segment := self.gpu.get(request.block_hashes[position - 1] + suffix):
                    return segment, position, context
        return None, 0, context

    def _by_group(self, tier: TierName, blocks: list[tuple[bytes, Segment]]) -> list[tuple[int, bytes]]:
        """The number of each group that has some of these blocks, with their hashes."""
        hashes: dict[bytes, list[bytes]] = {}
        in_chunks = tier != "gpu" and self._blocks_per_chunk > 1
        for key, segment in blocks:
            short = self._hashes_of(tier, key, segment) if in_chunks else key[_SHORT_HASH]
            hashes.setdefault(key[-_GROUP_BYTES:], []).append(short)
        return [(_group_of(suffix), b"".join(each)) for suffix, each in hashes.items()]

    def _hashes_of(self, tier: TierName, key: bytes, segment: Segment) -> bytes:
        """The hashes of the blocks that an offloaded chunk covers. A Mamba state belongs to its end alone."""
        group = _group_of(key)
        if self._blocks_per_chunk == 1 or group in self._state_groups:
            return key[_SHORT_HASH]
        end = segment.position_of(key[_SHORT_HASH])
        step = self._hashes_per_block[group]
        return b"".join(segment.hash_at(end - earlier * step) for earlier in range(self._blocks_per_chunk))

    def _is_current(self, context: Context) -> bool:
        """Whether a new request could have this context. It cannot once its adapter has been replaced."""
        path = context.adapter_path
        return not context.adapter or self._adapter_paths.get(context.adapter, path) == path


def _is_still_true(progress: _Progress, request: Any) -> bool:
    """A streaming session can replace the end of a request's tokens."""
    hashes = request.block_hashes
    return progress.position <= len(hashes) and progress.key.startswith(hashes[progress.position - 1])


def _group_of(key: bytes) -> int:
    return int.from_bytes(key[-_GROUP_BYTES:], "big")
