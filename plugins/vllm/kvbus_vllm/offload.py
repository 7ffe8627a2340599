"""The tiers below the GPU, whose connectors store chunks of blocks and may never announce an eviction."""

import msgspec

from kvbus.plugin import Ledger, Tier
from kvbus_vllm.events import Hash
from kvbus_vllm.groups import Groups

_CHUNKS = "an offload tier may serve only whole chunks, so a prompt that ends or differs inside one gets less"


class OffloadTier(msgspec.Struct):
    tier: Tier
    chunks: dict[int, int] = {}  # in tokens, by group
    evicts: bool = False

    @property
    def silence(self) -> str:
        return f"the {self.tier.name.lower()} tier has announced no eviction, and some connectors never do"


class Offload:
    def __init__(self, ledger: Ledger, groups: Groups, chunk_size: int | None) -> None:
        self._ledger, self._groups, self._chunk_size = ledger, groups, chunk_size
        self._tiers: dict[Tier, OffloadTier] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._tiers)

    def stored(self, hashes: list[Hash], group: int, tier: Tier, chunk: int, listed: bool) -> list[Hash]:
        """The blocks that a store covers. It gives a `chunk` size, or has `listed` them all, or neither."""
        if tier not in self._tiers:
            self._tiers[tier] = OffloadTier(tier)
            if tier is not Tier.CPU:
                self._ledger.caveat("high", self._tiers[tier].silence)
        if chunk:
            self._tiers[tier].chunks[group] = chunk
        covered = hashes if listed else self._whole_chunks(hashes, group, self._tiers[tier])
        if len(covered) > (1 if listed else len(hashes)):
            self._ledger.caveat("high", _CHUNKS)
        return covered

    def removed(self, hashes: list[Hash], group: int, tier: Tier) -> list[Hash]:
        if not (known := self._tiers.get(tier)):
            return []
        if not known.evicts:
            known.evicts = True
            self._ledger.lift(known.silence)
        return self._whole_chunks(hashes, group, known)

    def save(self) -> list[OffloadTier]:
        return [OffloadTier(each.tier, dict(each.chunks), each.evicts) for each in self._tiers.values()]

    def restore(self, saved: list[OffloadTier]) -> None:
        self._tiers = {each.tier: each for each in saved}

    def _whole_chunks(self, hashes: list[Hash], group: int, tier: OffloadTier) -> list[Hash]:
        """A chunk of several blocks goes by its last one's hash. Add the others."""
        chunk, spec = self._chunk_size or tier.chunks.get(group, 0), self._groups.specs.get(group)
        if (
            not spec or chunk <= spec.block_size or spec.kind == "mamba"
        ):  # a state is of the chunk's end alone
            return hashes
        covered = dict.fromkeys(hashes)
        for last in hashes:
            block = self._ledger.block(last)
            if not block or not block.placed or block.end % chunk:
                continue
            start = block.end - chunk
            while (parent := block.parent) is not None:
                above = self._ledger.block(parent)
                if not above or not start < above.end < block.end:
                    break
                covered[parent], block = None, above
        return list(covered)
