"""Turns vLLM's events into ledger operations.

Most of this is `_store`. A store that lists every block of its tokens names those blocks. One that skips some,
as window and Mamba groups do, only holds them, and they are placed once the whole batch has been read: by another
group's names, by `small_blocks`, or by `rehash`.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from operator import attrgetter

import msgspec

from kvbus.plugin import HitRules, Ledger, Orphan, Prompt, RefusedError, Scope, Tier, Tokens, Translator
from kvbus_vllm.adapters import Adapter, Adapters, FirstBlock
from kvbus_vllm.caveats import HIDES_OFFSETS, release_caveats
from kvbus_vllm.dialect import FULL_REPORTS
from kvbus_vllm.doubts import doubts
from kvbus_vllm.events import FULL, ArrayRelease, Cleared, Event, Hash, Removed, Skipped, Stored
from kvbus_vllm.extra_keys import Extras, read_extras
from kvbus_vllm.groups import NOT_CACHED, Groups, Spec
from kvbus_vllm.lmcache import ForeignChunks, SavedChunks
from kvbus_vllm.native_hash import likely_chains
from kvbus_vllm.offload import ChunkSize, Offload, OffloadTier
from kvbus_vllm.options import Options
from kvbus_vllm.rehash import Rehashing, SavedRehashing
from kvbus_vllm.small_blocks import SavedSmallBlocks, SmallBlocks

_PLAIN = Scope()
_MORE_THAN_ANY_LOAD = 2**30  # tokens
_PER_BLOCK = ("block_hashes", "parent_block_hash", "token_ids", "extra_keys")
# The fields of a store that say nothing of its particular blocks.
_common_fields = attrgetter(*(field for field in Stored.__struct_fields__ if field not in _PER_BLOCK))
_TIERS = {
    **dict.fromkeys(("gpu", "device"), Tier.GPU),
    **dict.fromkeys(("cpu", "cpu_pinned"), Tier.CPU),
    **dict.fromkeys(("storage", "disk"), Tier.DISK),
    **dict.fromkeys(("remote", "external"), Tier.REMOTE),
}


@lru_cache(64)
def _tier(medium: str | None, locality: str | None) -> Tier | None:
    if locality and locality.lower() == "remote":
        return Tier.REMOTE
    return _TIERS.get(medium.lower()) if medium else Tier.GPU


class _Saved(msgspec.Struct):
    """The translator's part of a checkpoint. Those from 0.1.0 lack the fields that have defaults."""

    specs: dict[int, Spec]
    offload: list[OffloadTier]
    array: ArrayRelease | None
    lookahead: int
    sends_extra_keys: bool
    unconfirmed: dict[int, list[Hash]] = {}
    offload_chunk: ChunkSize = ChunkSize()
    offload_shares_hashes: bool = True
    foreign: SavedChunks | None = None
    rehashing: SavedRehashing | None = None
    adapters: dict[str, Adapter] = {}
    full_reports: bool = False
    small_blocks: SavedSmallBlocks | None = None


class VllmTranslator(Translator[Options]):
    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._groups = Groups(ledger, options.chunk_size)
        self._offload = Offload(ledger, self._groups, options.offload_chunk_size)
        self._foreign = ForeignChunks(ledger)
        self._rehashing = Rehashing(ledger, options)
        self._small_blocks = SmallBlocks(ledger, self._groups)
        self._adapters = Adapters(ledger)
        self._array: ArrayRelease | None = None
        self._lookahead = 0
        self._sends_extra_keys = self._full_reports = False
        self._plain_store: object = None  # the common fields of the last store, if that was plain text
        self._unplaced: list[Stored] = []  # this batch's GPU stores that may need placing
        self._batch: list[Event] = []
        self._has_read_offload_stores = False  # those of this batch
        self._labelled: object = None  # what the rules and caveats were last worked out from
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options, self._labelled = options, None
        self._adapter_names = {number: name for name, number in options.adapters.items()}
        self._counts_copies = options.count_copies and not self._full_reports
        self._rehashing.configure(options)
        self._adapters.configure(options)
        self._declare_rules()

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        self._rehashing.learn_salt(scope.salt)

    def notice(self, notice: str) -> None:
        # A full report announces a hit's blocks again, exactly as if they were new copies.
        if notice == FULL_REPORTS and not self._full_reports:
            self._full_reports = True
            self.configure(self.options)

    def native_chains(self, prompt: Prompt, orphan: Orphan) -> Mapping[Hashable, Iterable[Hash]]:
        # The batch may have groups that have not been declared yet, as its first store is being named.
        sizes = (e.block_size for e in self._batch if type(e) is Stored and _tier(e.medium, None) is Tier.GPU)
        hash_size = math.gcd(orphan.block_size, self._groups.hash_size, *sizes)
        return likely_chains(prompt, orphan, hash_size, self.options)

    def save(self) -> _Saved:
        return _Saved(
            specs=dict(self._groups.specs),
            offload=self._offload.save(),
            array=self._array,
            lookahead=self._lookahead,
            sends_extra_keys=self._sends_extra_keys,
            unconfirmed=dict(self._groups.unconfirmed),
            offload_chunk=self._offload.inferred,
            offload_shares_hashes=self._offload.shares_hashes,
            foreign=self._foreign.save(),
            rehashing=self._rehashing.save(),
            adapters=self._adapters.save(),
            full_reports=self._full_reports,
            small_blocks=self._small_blocks.save(),
        )

    def restore(self, saved: object) -> None:
        state = msgspec.convert(saved, _Saved, builtin_types=(bytes,))
        self._groups.unconfirmed = state.unconfirmed
        self._groups.declare(state.specs)
        self._offload.restore(
            state.offload, state.offload_chunk, state.offload_shares_hashes and bool(state.offload)
        )
        if state.foreign:
            self._foreign.restore(state.foreign)
        if state.rehashing:
            self._rehashing.restore(state.rehashing)
        if state.small_blocks:
            self._small_blocks.restore(state.small_blocks)
        self._adapters.restore(state.adapters)
        self._array, self._lookahead = state.array, state.lookahead
        self._sends_extra_keys, self._full_reports = state.sends_extra_keys, state.full_reports
        self.configure(self.options)

    def apply(self, events: list[Event]) -> None:
        self._batch, self._has_read_offload_stores = events, False
        # The engine sends one removal for each block. Runs that `decode` has not joined are joined here.
        run: Removed | None = None
        for event in events:
            if type(event) is Removed:
                if (
                    run
                    and event.medium == run.medium
                    and event.group_idx == run.group_idx
                    and event.locality == run.locality
                ):
                    if not isinstance(run.block_hashes, list):
                        run.block_hashes = list(run.block_hashes)
                    run.block_hashes.extend(event.block_hashes)
                    continue
                if run:
                    self._remove(run)
                run = event
                continue
            if run:
                self._remove(run)
                run = None
            if type(event) is Stored:
                try:
                    self._store(event)
                except (ValueError, TypeError, OverflowError) as error:
                    self._skip_malformed(error)
            else:
                self._other(event)
        if run:
            self._remove(run)
        if self._unplaced:
            self._place()
        self._batch = []

    def _store(self, event: Stored) -> None:
        # Most stores are plain text, alike in all but their blocks, and need none of the checks again.
        keys = event.extra_keys
        if _common_fields(event) == self._plain_store and not (
            keys is not None and (any(keys) or not self._sends_extra_keys)
        ):
            hashes, tokens = event.block_hashes, Tokens.from_msgpack(event.token_ids)
            if len(tokens) == len(hashes) * event.block_size:
                self.ledger.name(
                    hashes, tokens, event.block_size, parent=event.parent_block_hash, scope=_PLAIN
                )
                self.ledger.hold(hashes, event.group_idx or 0, counted=self._counts_copies)
                return
        self._plain_store = None
        if event.kv_cache_spec_kind in NOT_CACHED:
            return
        tier = _tier(event.medium, event.locality)
        if tier is None:
            self.ledger.skip("blocks in a tier of an unknown name were skipped")
            return
        tokens = Tokens.from_msgpack(event.token_ids)
        covered, listed = len(tokens) - tokens.paired, len(event.block_hashes) * event.block_size
        skips_blocks = covered > listed and event.kv_cache_spec_kind not in FULL
        if covered and covered != listed and not skips_blocks and event.block_hashes:
            raise ValueError("the tokens do not fill the blocks")
        if tier is Tier.GPU:
            self._store_on_gpu(event, tokens, covered, dense=covered == listed > 0)
        else:
            self._store_off_gpu(event, tokens, tier, dense=covered == listed > 0)
        self._declare_rules()

    def _store_on_gpu(self, event: Stored, tokens: Tokens, covered: int, *, dense: bool) -> None:
        groups, group = self._groups, event.group_idx or 0
        if dense and groups.skips_partial_entry(event):
            return
        extras = read_extras(event) if dense else None
        if event.lora_name and not self._adapters.admits(
            event, extras and _first_block(event, tokens, extras)
        ):
            return
        if extras:
            self._name(event, tokens, extras)
        groups.learn(event, trusted=covered > 0 and bool(event.block_hashes and event.block_size))
        self._sends_extra_keys |= event.extra_keys is not None
        self.ledger.hold(event.block_hashes, group, counted=self._counts_copies)

        if event.kv_cache_spec_kind not in FULL and event.kv_cache_spec_kind is not None:
            self._unplaced.append(event)
        elif dense and not (event.lora_id or event.lora_name or event.block_mm_infos or self._lookahead):
            needs_checks = group in groups.unconfirmed or self._foreign.size
            self._plain_store = None if needs_checks else _common_fields(event)

    def _store_off_gpu(self, event: Stored, tokens: Tokens, tier: Tier, *, dense: bool) -> None:
        groups = self._groups
        if dense and not self.ledger.block(event.block_hashes[-1]):
            if self._names_its_scope(event):
                self._name(event, tokens, read_extras(event))
            elif event.group_idx is None:
                if not groups.specs:
                    self.ledger.skip(
                        "offloaded chunks that were announced before any GPU block cannot be placed"
                    )
                    return
                size = groups.block_size
                can_place = list(groups.specs) == [0] and not self._lookahead and not event.block_size % size
                self._offload.use(tier)
                self._foreign.store(event, tokens, tier, size if can_place else 0)
                return
        if not self._has_read_offload_stores:
            stores = [
                e for e in self._batch if type(e) is Stored and e.block_hashes and _tier(e.medium, e.locality)
            ]
            self._has_read_offload_stores = True
            self._place()
            self._offload.infer_chunk_size(stores)
        groups.learn(event, trusted=False)
        hashes = self._offload.stored(event, tier, dense)
        self.ledger.hold(hashes, event.group_idx or 0, tier, counted=self._counts_copies)

    def _names_its_scope(self, event: Stored) -> bool:
        """Whether an offload store can name its own blocks. Some connectors leave out the salt and media."""
        if self._lookahead and not event.lookahead_token_ids:
            return False
        if event.extra_keys is not None:
            return True
        # A release that sends no extra keys at all hides no more here than on the GPU.
        is_gpus_size = event.block_size == self._groups.block_size or not self._groups.specs
        fits = event.group_idx is not None or (is_gpus_size and not self._foreign.size)
        return fits and self.ledger.complete and not self._sends_extra_keys

    def _name(self, event: Stored, tokens: Tokens, extras: Extras) -> None:
        if extras.lacks_offsets:
            self.ledger.caveat("low", HIDES_OFFSETS)
        adapter = event.lora_name or self._adapter_names.get(event.lora_id or 0)
        scope = Scope(adapter, extras.salt) if adapter or extras.salt else _PLAIN
        lookahead = int(tokens.paired)
        if event.lookahead_token_ids:
            lookahead = len(event.lookahead_token_ids[-1])
            tokens.extend(event.lookahead_token_ids[-1])
        self.ledger.name(
            event.block_hashes,
            tokens,
            event.block_size,
            parent=event.parent_block_hash,
            scope=None if event.lora_id and not adapter else scope,
            media=extras.media,
            lookahead=lookahead,
            nameable=extras.nameable,
        )
        if event.parent_block_hash is None:
            self._foreign.saw_first_block(tokens, event.block_size, scope)
        self._lookahead = lookahead

    def _place(self) -> None:
        """Place the blocks of window and Mamba stores. A full-attention store may follow them in their batch."""
        stores, self._unplaced = self._unplaced, []
        try:
            if full_size := self._groups.full_block_size:
                for store in stores:
                    if store.block_size % full_size:
                        self._small_blocks.place(store)
                if self._small_blocks.run_starts(full_size):
                    full = [
                        e for e in self._batch if type(e) is Stored and _is_whole_full_store(e, full_size)
                    ]
                    self._small_blocks.join_branches(full, full_size, self._lookahead)
            elif stores and (unit := self._groups.hash_size):
                self._rehashing.place(stores, unit)
        except (ValueError, TypeError, OverflowError) as error:
            self._skip_malformed(error)

    def _remove(self, event: Removed) -> None:
        hashes, tier, group = event.block_hashes, _tier(event.medium, event.locality), event.group_idx or 0
        if tier is None:
            return
        if tier is not Tier.GPU:
            if not self._offload.saw_eviction(tier):
                return
            hashes = self._offload.whole_chunks(self._foreign.remove(hashes, tier), group)
        self.ledger.drop(hashes, group, tier, counted=self._counts_copies)

    def _other(self, event: Event) -> None:
        if isinstance(event, ArrayRelease):
            if not self._array or event.has_extra_keys > self._array.has_extra_keys:
                self._array = event
                self._declare_rules()
        elif isinstance(event, Skipped):
            if event.was_store:
                self.ledger.skip("a store that cannot be decoded was skipped")
            else:
                self.ledger.unknown_event()
        elif isinstance(event, Cleared):
            self._clear()
        else:
            self.ledger.skip()
            self.ledger.lost("an event that may have been a removal could not be decoded")

    def _clear(self) -> None:
        self._place()
        if self._offload.shares_hashes:  # the GPU pool and such a connector's pool send the very same event
            self.ledger.lost("the engine cleared one of its tiers, and did not say which")
        elif self._offload.in_use:  # LMCache keeps its chunks, and announces its own losses as removals
            self.ledger.clear(Tier.GPU)
        else:
            self.ledger.clear()
            self._adapters.clear()

    def _skip_malformed(self, error: Exception) -> None:
        cause = error if type(error) in (ValueError, RefusedError) else "a field is out of range"
        self.ledger.skip(f"a malformed store was skipped: {cause}")

    def _declare_rules(self) -> None:
        """Bring the ledger's hit rules and the release's caveats into line with what is known by now."""
        chunk, is_hybrid = self._offload.chunk_size, self._groups.is_hybrid
        known = (
            chunk,
            self._foreign.size,
            self._offload.tiers,
            self._offload.shares_hashes,
            self._groups.specs,
            self._groups.hits_inside_blocks,
            self._lookahead,
            self._array,
        )
        if known == self._labelled:
            return
        self._labelled = known
        step = chunk or self._foreign.size or 1
        rules = HitRules(
            minimum_hit=self.options.minimum_hit or 0,
            offload_step=step,
            offload_gain=_MORE_THAN_ANY_LOAD if self.options.offload_loads is False else chunk,
            offload_alone=True,
            offload_whole_prompts=step > 1 and not is_hybrid,
        )
        self.ledger.rules(rules)
        has_mamba = any(spec.kind == "mamba" for spec in self._groups.specs.values())
        keeps_two = bool(self.options.batch_invariant) and has_mamba and not self._offload.in_use
        self.ledger.reserve = max(self._lookahead, 2 if keeps_two else 1)
        for doubt, stands in doubts(
            self.options, self._groups, self._offload, has_lookahead=bool(self._lookahead)
        ):
            self.ledger.doubt(doubt, applies=stands)
        self._offload.label_hybrid()
        if self.options.adapter_paths:
            self._foreign.note_adapters()
        for applies, errs, reason in release_caveats(
            self.options,
            self._array,
            has_lookahead=bool(self._lookahead),
            counts_copies=self._counts_copies,
            is_hybrid=is_hybrid,
            offloads=self._offload.in_use,
        ):
            self.ledger.caveat(errs, reason, applies=bool(applies))


def _is_whole_full_store(event: Stored, full_size: int) -> bool:
    on_gpu = _tier(event.medium, event.locality) is Tier.GPU
    return on_gpu and event.kv_cache_spec_kind in FULL and event.block_size == full_size


def _first_block(event: Stored, tokens: Tokens, extras: Extras) -> FirstBlock | None:
    """The store's first block, if that starts a prompt and is plain text."""
    size = event.block_size
    lookahead = event.lookahead_token_ids[0] if event.lookahead_token_ids else []
    has_media = any(item.offset < size + len(lookahead) for item in extras.media)
    if event.parent_block_hash is not None or has_media or extras.nameable == 0 or tokens.paired:
        return None
    return FirstBlock((*tokens.slice(0, size).tolist(), *lookahead), size, extras.salt, event.block_hashes[0])
