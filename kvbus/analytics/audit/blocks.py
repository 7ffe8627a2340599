"""Which workers hold each block, and which blocks were removed lately, in bounded memory.

When there are too many blocks, only those whose hashes end in some zero bits are kept. A block has the same hash
on every worker, so its whole history is either in that sample or out of it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

V = TypeVar("V")

# The marks of schemas/README.md.
REMOVED = 0
GPU = 1
REMOTE = 4
LEADS_ON = 5
MARK_BITS = 7

SOON_SECONDS = 600.0  # for which a removed block is remembered
MOST_BLOCKS = 300_000  # held and removed ones together, which take about 50 MB


class Holding(NamedTuple):
    """The way in which a worker holds a block."""

    mark: int
    block_size: int
    is_on_prefill_worker: bool


@dataclass(eq=False)
class Removal:
    """The blocks that one worker lost between two heartbeats. Only the second heartbeat can say why."""

    worker: str
    at: float
    cause: Literal["evicted", "cleared", "unseen"] = "evicted"  # "unseen" blocks may still be cached


class SampledBlocks:
    """The sampled blocks of the whole fleet.

    Attributes:
        weight: How many blocks each sampled one stands for. It is a power of two.
    """

    def __init__(self, most_blocks: int = MOST_BLOCKS) -> None:
        self.weight = 1
        self._most_blocks = most_blocks
        self._by_worker: dict[str, dict[int, Holding]] = {}
        self._holder_counts: dict[Holding, Counter[int]] = {}
        self._removals: dict[int, Removal] = {}
        self._held = 0

    def __len__(self) -> int:
        return self._held + len(self._removals)

    def sample(self, hashes: bytes, marks: bytes) -> Iterable[tuple[int, int]]:
        """The hash and the mark of each of a message's entries that is in the sample."""
        all_hashes = np.frombuffer(hashes, dtype="<u8")
        all_marks = np.frombuffer(marks, dtype=np.uint8) & MARK_BITS
        is_kept = all_hashes % self.weight == 0
        return zip(all_hashes[is_kept].tolist(), all_marks[is_kept].tolist(), strict=True)

    def is_held_by(self, worker: str, block: int) -> bool:
        return block in self._by_worker.get(worker, ())

    def holdings_of(self, block: int) -> list[Holding]:
        return [holding for holding, counts in self._holder_counts.items() if block in counts]

    def recent_removal(self, block: int, now: float) -> Removal | None:
        removal = self._removals.get(block)
        return removal if removal and now - removal.at <= SOON_SECONDS else None

    def hold(self, worker: str, block: int, holding: Holding) -> Holding | None:
        """Return how the worker held the block before, if it did."""
        before = self._release(worker, block)
        self._by_worker.setdefault(worker, {})[block] = holding
        self._holder_counts.setdefault(holding, Counter())[block] += 1
        self._held += 1
        # Another worker's unseen blocks are still to be told from those that it computes.
        if (removal := self._removals.get(block)) and removal.worker == worker:
            del self._removals[block]
        return before

    def remove(self, block: int, removal: Removal) -> None:
        if self._release(removal.worker, block):
            self._removals[block] = removal

    def remove_all(self, removal: Removal) -> None:
        for block in list(self._by_worker.get(removal.worker, ())):
            self.remove(block, removal)
        self._by_worker.pop(removal.worker, None)

    def make_room(self, now: float) -> None:
        """If there are too many blocks, forget old removals, and then halve the sample until there is room."""
        if len(self) <= self._most_blocks:
            return
        self._removals = {
            block: each for block, each in self._removals.items() if now - each.at <= SOON_SECONDS
        }
        while len(self) > self._most_blocks * 3 // 4:
            self.weight *= 2
            self._removals = self._still_sampled(self._removals)
            self._by_worker = {name: self._still_sampled(held) for name, held in self._by_worker.items()}
            self._holder_counts = {
                holding: Counter(self._still_sampled(counts))
                for holding, counts in self._holder_counts.items()
            }
            self._held = sum(map(len, self._by_worker.values()))

    def _still_sampled(self, table: dict[int, V]) -> dict[int, V]:
        return {block: value for block, value in table.items() if block % self.weight == 0}

    def _release(self, worker: str, block: int) -> Holding | None:
        holding = self._by_worker.get(worker, {}).pop(block, None)
        if holding:
            self._held -= 1
            counts = self._holder_counts[holding]
            counts[block] -= 1
            if not counts[block]:
                del counts[block]
        return holding
