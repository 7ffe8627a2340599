"""The tiers below the GPU, for connectors that announce blocks under vLLM's own hashes.

A connector takes over where the GPU's hit ends. It may store and load several blocks as one chunk, which it
announces by the hash of the last. It then loads only whole chunks, and only if that gains at least one.
"""

import math
from collections.abc import Sequence

import msgspec

from kvbus.plugin import Ledger, Tier
from kvbus_vllm.events import FULL, Hash, Stored
from kvbus_vllm.groups import CHUNKED, WINDOWED, Groups, Spec

_MAYBE_CHUNKS = (
    "an offload tier may serve only whole chunks, so a prompt that ends or differs inside one gets less"
)
_GUESSED = (
    "the size of an offloaded chunk is not in the events, so hits may be too {}; set `offload_chunk_size`"
)
_BETWEEN_STEPS = (
    "with offloading in chunks or groups of different block sizes, a hybrid model's hit may end between the "
    "positions that kvbus knows"
)
_STRICTER = "for this model's chunked attention or window, an offload connector may need more blocks than the GPU does"
_INSIDE_BLOCK = "when the GPU's hit ends inside a block, an offload connector may add nothing to it"


class OffloadTier(msgspec.Struct):
    tier: Tier
    chunks: dict[int, int] = {}  # tokens by group, from the `block_size` of stores that have no tokens
    evicts: bool = False

    @property
    def no_eviction(self) -> str:
        return f"the {self.tier.name.lower()} tier has announced no eviction, and some connectors never do"


class ChunkSize(msgspec.Struct, frozen=True):
    """What the events have shown of a connector's chunks."""

    tokens: int = 0  # the greatest common divisor of the positions at which they end
    certain: bool = False


class Offload:
    def __init__(self, ledger: Ledger, groups: Groups, chunk_size: int | None) -> None:
        self._ledger, self._groups, self._configured = ledger, groups, chunk_size
        self._tiers: dict[Tier, OffloadTier] = {}
        self.inferred = ChunkSize()
        self.shares_hashes = False  # whether any store has had vLLM's own hashes, unlike LMCache's

    @property
    def in_use(self) -> bool:
        return bool(self._tiers)

    @property
    def tiers(self) -> tuple[Tier, ...]:
        return tuple(self._tiers)

    @property
    def chunk_size(self) -> int:
        """The tokens in a chunk, or 0 if the connector loads single blocks."""
        announced = (size for tier in self._tiers.values() for size in tier.chunks.values())
        size = self._configured or max(announced, default=0) or self.inferred.tokens
        return size if size > self._groups.block_size else 0

    def use(self, tier: Tier) -> None:
        """A tier's blocks may be gone without notice, until it has shown that it announces evictions."""
        if tier not in self._tiers:
            self._tiers[tier] = OffloadTier(tier)
            self._ledger.caveat("high", self._tiers[tier].no_eviction)

    def saw_eviction(self, tier: Tier) -> bool:
        """Take note of an eviction. Return whether the tier has stored anything."""
        if (known := self._tiers.get(tier)) and not known.evicts:
            known.evicts = True
            self._ledger.lift(known.no_eviction)
        return known is not None

    def infer_chunk_size(self, events: list[Stored]) -> None:
        """Learn from all the offload stores of a batch, before any of them is applied."""
        size, (chunk, certain) = self._groups.block_size, msgspec.structs.astuple(self.inferred)
        if self._configured or chunk == size:
            return
        starts_at = []
        for event in events:
            spec, block = (
                self._groups.specs.get(event.group_idx or 0),
                self._ledger.block(event.block_hashes[-1]),
            )
            if not spec or spec.block_size != size or not block or not block.placed or block.end % size:
                continue
            if not event.block_size:
                chunk = math.gcd(chunk, block.end)
                starts_at += [block.end] if spec.kind in FULL and self._ledger.complete else []
            elif event.block_size == size and event.kv_cache_spec_kind in FULL:  # it lists its whole chunk
                chunk, certain = math.gcd(chunk, len(event.block_hashes) * size), True
        if chunk < self.inferred.tokens:
            for tier in self._tiers:
                self._ledger.clear(tier)
            self._ledger.skip(
                "offloaded chunks were smaller than they first seemed; set `offload_chunk_size`"
            )
        # Full attention is offloaded from a prompt's start, so some chunk must end at one chunk's length.
        self.inferred = ChunkSize(chunk, certain or chunk == size or chunk in starts_at)
        self._label()

    def stored(self, event: Stored, tier: Tier, has_tokens: bool) -> Sequence[Hash]:
        """Return the blocks that a store covers."""
        hashes, group = event.block_hashes, event.group_idx or 0
        self.use(tier)
        self.shares_hashes = True
        if has_tokens:
            if len(hashes) > 1 and not self.chunk_size:
                self._ledger.caveat("high", _MAYBE_CHUNKS)
            return hashes
        if event.block_size > self._groups.block_size:
            self._tiers[tier].chunks[group] = event.block_size
        return self.whole_chunks(hashes, group, storing=True)

    def whole_chunks(self, hashes: Sequence[Hash], group: int, *, storing: bool = False) -> Sequence[Hash]:
        """Add the earlier blocks of each chunk that these hashes end."""
        spec, chunk = self._groups.specs.get(group), self.chunk_size
        if not chunk or not spec or spec.kind == "mamba":  # a Mamba state belongs to the chunk's end alone
            return hashes
        chunk = chunk * spec.block_size // self._groups.block_size  # every group's chunk has as many blocks
        listed, covered = set(hashes), []
        for last in hashes:
            block = self._ledger.block(last)
            if storing and not (block and block.placed):
                self._ledger.skip("an offloaded chunk was announced after its blocks had been forgotten")
            if block and block.placed and not block.end % chunk and block.parent not in listed:
                covered += blocks_after(self._ledger, last, block.end - chunk)
            else:
                covered.append(last)
        return covered

    def label_hybrid(self) -> None:
        """Say where a connector's rule for a hybrid model differs from the one that the ledger applies."""
        groups = self._groups
        # The connector looks each group up at that group's own block size, and may use a prompt's last chunk.
        has_steps = bool(self.chunk_size) or groups.hash_size != groups.block_size
        self._ledger.caveat("low", _BETWEEN_STEPS, applies=self.in_use and groups.is_hybrid and has_steps)
        if self.in_use and any(map(_connectors_ask_more, groups.specs.values())):
            self._ledger.caveat("high", _STRICTER)
        if self.in_use and groups.hits_inside_blocks:
            self._ledger.caveat("high", _INSIDE_BLOCK)

    def save(self) -> list[OffloadTier]:
        return [OffloadTier(each.tier, dict(each.chunks), each.evicts) for each in self._tiers.values()]

    def restore(self, tiers: list[OffloadTier], inferred: ChunkSize, shares_hashes: bool) -> None:
        self._tiers = {each.tier: each for each in tiers}
        self.inferred, self.shares_hashes = inferred, shares_hashes
        for each in tiers:
            if not each.evicts:
                self._ledger.caveat("high", each.no_eviction)
        self._label()

    def _label(self) -> None:
        is_guessed = bool(self.inferred.tokens) and not self.inferred.certain
        for errs in ("high", "low"):
            self._ledger.caveat(errs, _GUESSED.format(errs), applies=is_guessed)


def _connectors_ask_more(spec: Spec) -> bool:
    """Whether a connector may refuse a hit that meets the GPU's rule. The events do not say which connector runs.

    OffloadingConnector treats chunked attention as a window of one chunk, and needs a whole window where the GPU
    needs one token less. SimpleCPUOffloadConnector takes over only at the end of an attention chunk.
    """
    if spec.kind in WINDOWED and spec.window and spec.block_size:
        return not (spec.window - 1) % spec.block_size
    return spec.kind == CHUNKED


def blocks_after(ledger: Ledger, last: Hash, start: int) -> list[Hash]:
    """The block `last`, and those of its ancestors that end after `start` tokens."""
    blocks, block = [last], ledger.block(last)
    while block and (parent := block.parent) is not None:
        above = ledger.block(parent)
        if not above or not start < above.end < block.end:
            break
        blocks.append(parent)
        block = above
    return blocks
