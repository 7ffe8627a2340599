"""From vLLM's events to ledger operations."""

from functools import lru_cache
from operator import attrgetter

import msgspec

from kvbus.plugin import Errs, Ledger, Scope, Tier, Tokens, Translator
from kvbus_vllm.events import ArrayRelease, Cleared, Event, Removed, Skipped, Stored
from kvbus_vllm.extra_keys import read_extras
from kvbus_vllm.groups import FULL, NO_PART, Groups, Spec
from kvbus_vllm.offload import Offload, OffloadTier
from kvbus_vllm.options import Options

_BASE = Scope()
_PER_BLOCK = ("block_hashes", "parent_block_hash", "token_ids", "extra_keys")
_setting = attrgetter(*(field for field in Stored.__struct_fields__ if field not in _PER_BLOCK))
_TIERS = {
    **dict.fromkeys(("gpu", "device"), Tier.GPU),
    **dict.fromkeys(("cpu", "cpu_pinned"), Tier.CPU),
    **dict.fromkeys(("storage", "disk"), Tier.DISK),
    **dict.fromkeys(("remote", "external"), Tier.REMOTE),
}

_HIDES_SCOPES = "before 0.17, vLLM does not send salts or media, so their blocks count as plain text"
_HIDES_EAGLE = (
    "before 0.33, vLLM does not say if EAGLE gives up the last block; set `eagle = false` if it is off"
)
_EAGLE = "with EAGLE before 0.33, the engine gives up the last block that matches"
_HIDES_OFFSETS = "this release does not say where media items start, so matches stop before them"
_NO_COUNTS = "copies are not counted, so a block counts as gone when its first copy goes"


@lru_cache(64)
def _tier(medium: str | None, locality: str | None) -> Tier | None:
    if locality and locality.lower() == "remote":
        return Tier.REMOTE
    return _TIERS.get(medium.lower()) if medium else Tier.GPU


class _Saved(msgspec.Struct):
    specs: dict[int, Spec]
    offload: list[OffloadTier]
    array: ArrayRelease | None
    lookahead: int
    sends_extra_keys: bool


class VllmTranslator(Translator[Options]):
    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._groups = Groups(ledger, options.chunk_size)
        self._array: ArrayRelease | None = None
        self._lookahead = 0
        self._sends_extra_keys = False
        self._usual: object = None  # the setting of the last store, if that was plain
        self._offload = Offload(ledger, self._groups, options.offload_chunk_size)
        self.configure(options)

    def configure(self, options: Options) -> None:
        """Say what this release hides, going by its version or else by the shape of its events."""
        self.options, array = options, self._array
        self._adapters = {number: name for name, number in options.adapters.items()}
        hides_scopes, hides_eagle = options.older_than(17), options.older_than(33)
        if array and hides_eagle is None:
            hides_scopes, hides_eagle = not array.has_extra_keys, True
        caveats: tuple[tuple[bool | None, Errs, str], ...] = (
            (hides_scopes, "high", _HIDES_SCOPES),
            (hides_eagle and options.eagle is None, "high", _HIDES_EAGLE),
            (hides_eagle is not False and options.eagle and not self._lookahead, "high", _EAGLE),
            (options.older_than(19) and not hides_scopes, "low", _HIDES_OFFSETS),
            (not options.count_copies, "low", _NO_COUNTS),
        )
        for applies, errs, reason in caveats:
            if applies:
                self.ledger.caveat(errs, reason)
            else:
                self.ledger.lift(reason)

    def save(self) -> _Saved:
        specs, tiers = dict(self._groups.specs), self._offload.save()
        return _Saved(specs, tiers, self._array, self._lookahead, self._sends_extra_keys)

    def restore(self, saved: object) -> None:
        state = msgspec.convert(saved, _Saved)
        self._groups.declare(state.specs)
        self._offload.restore(state.offload)
        self._array, self._lookahead, self._sends_extra_keys = (
            state.array,
            state.lookahead,
            state.sends_extra_keys,
        )
        self.configure(self.options)

    def apply(self, events: list[Event]) -> None:
        # The engine sends one removal for each block, so a run of them is joined into one call.
        run: Removed | None = None
        for event in events:
            if type(event) is Removed:
                if run and (run.medium, run.group_idx, run.locality) == (
                    event.medium,
                    event.group_idx,
                    event.locality,
                ):
                    run.block_hashes += event.block_hashes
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
                    cause = error if type(error) is ValueError else "a field is out of range"
                    self.ledger.skip(f"a malformed store was skipped: {cause}")
            else:
                self._other(event)
        if run:
            self._remove(run)

    def _other(self, event: Event) -> None:
        if isinstance(event, ArrayRelease):
            if not self._array or event.has_extra_keys > self._array.has_extra_keys:
                self._array = event
                self.configure(self.options)
        elif isinstance(event, Skipped):
            self.ledger.skip("a store that cannot be decoded was skipped" if event.was_store else None)
        elif not isinstance(event, Cleared):
            self.ledger.skip()
            self.ledger.lost("an event that may have been a removal could not be decoded")
        elif self._offload.in_use:  # the GPU pool and an offload pool send the very same event
            self.ledger.lost("the engine cleared one of its tiers, and did not say which")
        else:
            self.ledger.clear()

    def _store(self, event: Stored) -> None:
        # Most stores are plain text, alike in all but their blocks, and need none of the checks again.
        keys = event.extra_keys
        if _setting(event) == self._usual and not (keys and (any(keys) or not self._sends_extra_keys)):
            hashes, tokens = event.block_hashes, Tokens.from_msgpack(event.token_ids)
            if len(tokens) == len(hashes) * event.block_size:
                self.ledger.name(
                    hashes, tokens, event.block_size, parent=event.parent_block_hash, scope=_BASE
                )
                self.ledger.hold(hashes, event.group_idx or 0, counted=self.options.count_copies)
                return
        self._usual = None
        if event.kv_cache_spec_kind in NO_PART:
            return
        tier = _tier(event.medium, event.locality)
        if tier is None:
            self.ledger.skip("blocks in a tier of an unknown name were skipped")
            return
        hashes, group = event.block_hashes, event.group_idx or 0
        tokens = Tokens.from_msgpack(event.token_ids)
        covered, size = len(tokens) - tokens.paired, len(hashes) * event.block_size
        # Window and Mamba groups skip blocks and do not say which. Another group's store names those.
        sparse = covered > size and event.kv_cache_spec_kind not in FULL
        if covered and covered != size and not sparse and hashes:
            raise ValueError("the tokens do not fill the blocks")
        on_gpu, dense = tier is Tier.GPU, covered == size > 0
        if on_gpu and dense and self._groups.is_inside_a_block(event):
            self.ledger.skip("the engine also reuses parts of blocks, which cannot be placed")
            return

        if dense and (on_gpu or self._describes_itself(event)):
            self._name(event, tokens)
        self._groups.learn(event, trusted=on_gpu and covered > 0 and size > 0)
        if on_gpu:
            self._sends_extra_keys |= keys is not None
            is_plain = not (event.lora_id or event.lora_name or event.block_mm_infos or self._lookahead)
            if dense and is_plain:
                self._usual = _setting(event)
        else:
            hashes = self._offload.stored(hashes, group, tier, 0 if covered else event.block_size, dense)
        self.ledger.hold(hashes, group, tier, counted=self.options.count_copies)

    def _describes_itself(self, event: Stored) -> bool:
        """Whether an offload store can name its blocks. Some connectors leave out the salt and media."""
        if self.ledger.block(event.block_hashes[-1]) or (self._lookahead and not event.lookahead_token_ids):
            return False
        return event.extra_keys is not None or (self.ledger.complete and not self._sends_extra_keys)

    def _name(self, event: Stored, tokens: Tokens) -> None:
        extras = read_extras(event)
        if extras.lacks_offsets:
            self.ledger.caveat("low", _HIDES_OFFSETS)
        adapter = event.lora_name or self._adapters.get(event.lora_id or 0)
        scope = Scope(adapter, extras.salt) if adapter or extras.salt else _BASE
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
        if lookahead != self._lookahead:
            self._lookahead, self.ledger.reserve = lookahead, max(lookahead, 1)
            self.configure(self.options)

    def _remove(self, event: Removed) -> None:
        tier, group = _tier(event.medium, event.locality), event.group_idx or 0
        if tier is not None:
            hashes = event.block_hashes
            hashes = hashes if tier is Tier.GPU else self._offload.removed(hashes, group, tier)
            self.ledger.drop(hashes, group, tier, counted=self.options.count_copies)
