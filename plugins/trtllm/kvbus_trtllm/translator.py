"""Turns TensorRT-LLM's events, polled or from its ZMQ stream, into ledger operations."""

import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from kvbus.plugin import Ledger, NativeHash, Orphan, Prompt, RefusedError, Scope, Tier, Translator
from kvbus_trtllm import backoff, native_hash
from kvbus_trtllm.events import (
    Created,
    Event,
    Removed,
    Stored,
    StreamCleared,
    StreamEvent,
    StreamRemoved,
    StreamStored,
    Updated,
)
from kvbus_trtllm.groups import Groups
from kvbus_trtllm.options import Options
from kvbus_trtllm.releases import RELEASES, delays_every_event
from kvbus_trtllm.scopes import Scopes
from kvbus_trtllm.solver import FirstBlock
from kvbus_trtllm.stores import V2_MEDIA, Stores, native, read_streamed_tokens

_MALFORMED = (ValueError, TypeError, OverflowError, struct.error)
_TIERS = {0: Tier.GPU, 1: Tier.CPU}  # any further level is a disk

_HIDES_EVICTIONS = (
    "the V1 manager does not announce every eviction, such as that of a block whose parent has gone"
)
_LATE = "TensorRT-LLM 1.2 announces its {} 2 to 4 s late; upgrade to 1.3"
_HIDES_WINDOWS = "the ZMQ stream leaves out sliding windows; set `sliding_windows = false` if there are none"
_HIDES_STATE = (
    "the ZMQ stream leaves out state-space layers; set `state_space_layers = false` if there are none"
)


class TrtllmTranslator(Translator[Options]):
    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._groups, self._scopes = Groups(options, ledger), Scopes(options, ledger)
        self._stores = Stores(ledger, self._groups, self._scopes)
        self._offloads = self._is_v1 = self._is_streamed = False
        self._update_caveats()

    def apply(self, events: Event | list[StreamEvent]) -> None:
        if isinstance(events, list):
            for event in events:
                self._apply_streamed(event)
        else:
            self._apply_polled(events)

    def configure(self, options: Options) -> None:
        self.options = options
        self._groups.configure(options)
        self._scopes.configure(options)
        self._update_caveats()

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        self._scopes.learn(scope, adapter_id)

    def native_chains(self, prompt: Prompt, orphan: Orphan) -> Mapping[Hashable, Iterable[NativeHash]]:
        adapter = self._scopes.id_of(prompt.adapter) if prompt.adapter else None
        if prompt.adapter and adapter is None:
            return {}
        as_bytes = isinstance(orphan.parent, bytes)
        return native_hash.likely_chains(prompt, orphan.block_size, adapter, as_bytes, self.options)

    def save(self) -> Any:
        return [self._groups.save(), self._scopes.save(), self._offloads, self._is_v1, self._is_streamed]

    def restore(self, saved: Any) -> None:
        groups, scopes, self._offloads, self._is_v1, self._is_streamed = saved
        self._groups.restore(groups)
        self._scopes.restore(scopes, self.options)
        self._update_caveats()

    def _update_caveats(self) -> None:
        if self._is_v1:
            self.ledger.caveat("high", _HIDES_EVICTIONS)
        options = self.options
        self.ledger.reserve = 1 + (options.reuse_match_backoff or 0)
        self.ledger.caveat("high", backoff.REASON, applies=bool(options.reuse_match_backoff))
        is_late = delays_every_event(options.version) and not self._is_streamed
        self.ledger.caveat("high", _LATE.format("removals"), applies=is_late)
        self.ledger.caveat("low", _LATE.format("stores"), applies=is_late)
        for doubt in RELEASES.doubts:
            self.ledger.doubt(doubt, applies=RELEASES.exclude(options.version))
        self.ledger.caveat("high", _HIDES_WINDOWS, applies=self._is_streamed and options.sliding_windows)
        self.ledger.caveat("high", _HIDES_STATE, applies=self._is_streamed and options.state_space_layers)

    def _apply_polled(self, event: Event) -> None:
        if event.layer_group_id is None and (event.window_size or 0) < 0:
            # This is V1's window for recurrent layers. Its stores mix snapshots with unmarked placeholders,
            # under parents that may be false, so only the attention windows can give a bound.
            self._groups.note_recurrent_window()
            return
        data, group = event.data, self._groups.key(event)
        algo = event.hash_algo or self.options.hash_algo
        is_v1 = event.layer_group_id is None and algo in (None, "v1_block_key")
        if type(data) is Updated:
            if data.cache_level:  # otherwise only its priority changed
                self._offloads = True
                tier = _TIERS.get(data.cache_level.new_value, Tier.DISK)
                self.ledger.move(native([data.block_hash]), group, tier)
        elif type(data) is Removed:
            self.ledger.drop(native(data.block_hashes), group, None, counted=False)
        elif type(data) is Stored:
            if data.blocks:
                is_v1 &= type(data.blocks[0].block_hash) is int
                try:
                    self._store(data, group, "v1_block_key" if is_v1 else algo, is_v1)
                except _MALFORMED as error:
                    self._skip_store(error)
        elif type(data) is Created:
            self._groups.created(group, data.num_blocks_per_cache_level)
        else:
            self._unreadable(data)
        if is_v1 and not self._is_v1:
            self._is_v1 = True
            self._update_caveats()

    def _store(self, event: Stored, group: int, algo: str | None, is_v1: bool) -> None:
        hashes = self._stores.name(event, algo, is_v1=is_v1)
        parent = None if event.parent_hash is None else native([event.parent_hash])[0]
        self._groups.note_store(group, parent, whole=len(hashes), has_short=len(hashes) < len(event.blocks))
        levels = [block.cache_level for block in event.blocks]
        if not (self._offloads or any(levels)):
            self.ledger.hold(hashes, group, counted=False)
            return
        self._offloads = True
        for level in sorted(set(levels)):
            tier = _TIERS.get(level, Tier.DISK)
            there = [block for block, at in zip(hashes, levels, strict=False) if at == level]
            self.ledger.move(there, group, tier)  # a store may repeat, and a block is in one tier
            self.ledger.hold(there, group, tier, counted=False)

    def _apply_streamed(self, event: StreamEvent) -> None:
        group = self._groups.stream_key()
        if not self._is_streamed:
            self._is_streamed = True
            self._update_caveats()
        if type(event) is StreamRemoved:
            self.ledger.drop(event.block_hashes, group, None, counted=False)
        elif type(event) is StreamStored:
            try:
                self._store_streamed(event, group)
            except _MALFORMED as error:
                self._skip_store(error)
        elif type(event) is StreamCleared:
            self.ledger.clear()
        else:
            self._unreadable(event)

    def _store_streamed(self, event: StreamStored, group: int) -> None:
        hashes, size, parent = event.block_hashes, event.block_size, event.parent_block_hash
        tokens, text_tokens = read_streamed_tokens(event.token_ids)
        if len(tokens) != len(hashes) * size:
            raise ValueError("the tokens do not fill the blocks")
        if not len(tokens):
            return
        self._groups.note_block_length(size, is_whole=True)
        nameable = text_tokens // size
        if nameable < len(hashes):
            self.ledger.caveat("low", V2_MEDIA)
        scopes: Sequence[Scope | None] = (None,)
        if parent is None:
            first = FirstBlock(hashes[0], None, tokens.slice(0, size).tolist())
            # A first block with media never matches, whatever its scope.
            scopes = self._scopes.of_first_block(first) if nameable else (Scope(),)
        for scope in scopes:
            self.ledger.name(hashes, tokens, size, parent=parent, scope=scope, nameable=nameable)
        self.ledger.hold(hashes, group, counted=False)

    def _skip_store(self, error: Exception) -> None:
        cause = error if type(error) in (ValueError, RefusedError) else "a field is out of range"
        self.ledger.skip(f"a malformed store was skipped: {cause}")

    def _unreadable(self, event: Any) -> None:
        if event.type in ("stored", "BlockStored"):
            self.ledger.skip("a store that cannot be decoded was skipped")
        elif event.type in (None, "removed", "updated", "BlockRemoved"):
            self.ledger.skip()
            self.ledger.lost("an event that may have been a removal could not be decoded")
        elif event.type == "created":  # it gives only the capacity
            self.ledger.skip()
        else:
            self.ledger.unknown_event()
