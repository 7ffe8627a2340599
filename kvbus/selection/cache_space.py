"""Tells which workers' caches are turning over fastest, and which prefixes many conversations begin with.

One pooled cache would evict the fleet's oldest block. A worker evicts its own oldest, and the age of that is its
capacity over the rate at which it stores new tokens. So the fleet comes close to one pooled cache if every worker
stores at the same rate for its size.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_MEMORY = 0.5  # writes fade over this share of the fleet's capacity
SLACK = 0.2  # the share of its cache that a worker may fill before that counts against it
_UNREPORTED_FADE = 0.7  # with each report. Not every booked token is stored in a block that is announced.
_LARGEST_SCALE = 1e100
_MOST_FORKS = 16_384
_COMMON_FROM = 2  # earlier requests whose match ended at the same place


@dataclass(slots=True)
class WorkerWrites:
    """The tokens that one worker has stored, for this router and for any other.

    Attributes:
        capacity: The tokens that its cache holds, or 0 if that is not known.
        total: All that it has stored so far.
    """

    capacity: int = 0
    total: float = 0.0
    recent: float = 0.0  # multiplied by `CacheSpace.scale`
    unreported: float = 0.0  # booked by this router, and not yet seen in a report
    reported: int | None = None  # the bridge's count at the last report


class CacheSpace:
    """The recent writes of a fleet. A worker of unknown capacity is taken to have the others' mean, or `assumed`."""

    def __init__(self, assumed: int) -> None:
        self.workers: dict[str, WorkerWrites] = {}
        self._assumed = assumed
        self.usual_capacity = self._fleet_capacity = float(assumed)
        self.scale = 1.0  # it grows, so that older writes fade without being visited

    def set_workers(self, names: Sequence[str]) -> None:
        self.workers = {name: self.workers.get(name) or WorkerWrites() for name in names}
        self._add_up_capacity()

    def capacity(self, worker: str) -> float:
        return self.workers[worker].capacity or self.usual_capacity

    def set_capacity(self, worker: str, tokens: int) -> None:
        if tokens and tokens != self.workers[worker].capacity:
            self.workers[worker].capacity = tokens
            self._add_up_capacity()

    def book(self, worker: str, tokens: int) -> None:
        writes = self.workers[worker]
        writes.unreported += tokens
        self._write(writes, tokens)

    def report(self, worker: str, stored_tokens: int) -> None:
        """Take the bridge's count of all stored tokens. Those that were booked here are counted already."""
        writes = self.workers[worker]
        new = 0 if writes.reported is None else max(stored_tokens - writes.reported, 0)
        self._write(writes, max(new - writes.unreported, 0))
        writes.reported = stored_tokens
        writes.unreported = max(writes.unreported - new, 0) * _UNREPORTED_FADE

    def clear(self, worker: str) -> None:
        self.workers[worker].recent = 0.0

    def recent_fill(self, workers: Sequence[str]) -> float:
        """The share of these workers' caches that they have written lately."""
        recent = sum(self.workers[name].recent / self.scale for name in workers)
        return recent / sum(map(self.capacity, workers))

    def pressures(self, workers: Sequence[str], recent_fill: float | None = None) -> list[float]:
        """Return each worker's recent writes for its size, relative to a `recent_fill`, by default their own."""
        mean = SLACK + (self.recent_fill(workers) if recent_fill is None else recent_fill)
        return [
            (SLACK + self.workers[name].recent / self.scale / self.capacity(name)) / mean for name in workers
        ]

    def _write(self, writes: WorkerWrites, tokens: float) -> None:
        writes.total += tokens
        self.scale *= math.exp(min(tokens / (_MEMORY * self._fleet_capacity), 10))
        writes.recent += tokens * self.scale
        if self.scale > _LARGEST_SCALE:
            for each in self.workers.values():
                each.recent /= self.scale
            self.scale = 1.0

    def _add_up_capacity(self) -> None:
        known = [writes.capacity for writes in self.workers.values() if writes.capacity]
        self.usual_capacity = sum(known) / len(known) if known else self._assumed
        self._fleet_capacity = self.usual_capacity * max(len(self.workers), 1)


class CommonPrefixes:
    """Finds the prefixes, such as system prompts, after which conversations go their own ways.

    The best match of a later turn ends further on each time. That of a new conversation always ends at the same
    place, so it is enough to count where best matches end.
    """

    def __init__(self) -> None:
        self._ends: OrderedDict[int, int] = OrderedDict()  # by prefix hash, least recently used first

    def __contains__(self, prefix: int) -> bool:
        return self._ends.get(prefix, 0) >= _COMMON_FROM

    def note_match(self, prefix: int) -> None:
        self._ends[prefix] = self._ends.pop(prefix, 0) + 1
        if len(self._ends) > _MOST_FORKS:
            self._ends.popitem(last=False)
