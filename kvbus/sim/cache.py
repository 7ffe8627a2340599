"""A paged prefix cache that evicts its least recently used blocks, leaves first.

Blocks that have always been used together are kept as one run, so work follows requests and not blocks.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

Keys: TypeAlias = tuple[int, ...]  # each key stands for a block together with all the blocks before it


@dataclass(slots=True, eq=False)
class _BlockRun:
    keys: Keys  # empty for blocks of output, which no later prompt can match
    size: int
    users: int


class PrefixCache:
    """A cache of `capacity` blocks.

    A prompt's whole blocks have keys, and can be shared. Its last partial block and its output are private:
    they take up room, but have no keys.
    """

    def __init__(self, capacity: int) -> None:
        self.room = capacity
        """Blocks that are empty or idle."""
        self._empty = capacity
        self._runs: dict[int, _BlockRun] = {}  # by first key
        self._idle: OrderedDict[_BlockRun, None] = OrderedDict()  # unused runs, in order of eviction

    def __iter__(self) -> Iterator[int]:
        """Yield the key of each cached block."""
        for run in self._runs.values():
            yield from run.keys

    def held(self, keys: Keys, stop: int) -> int:
        """Return how many leading blocks of keys[:stop] are cached."""
        return sum(size for _, size in self._walk(keys, 0, stop))

    def in_use(self, keys: Keys) -> int:
        """Return how many of these blocks a running request already uses."""
        return sum(size for run, size in self._walk(keys, 0, len(keys)) if run.users)

    def take(self, keys: Keys, start: int, stop: int, private: int) -> tuple[int, list[int]] | None:
        """Take keys[start:stop] and `private` more blocks, for a request that already has keys[:start].

        Return the position of the first key that was not cached, and the keys that were evicted. If there is
        no room, take nothing and return None.
        """
        found = list(self._walk(keys, start, stop))
        needed = stop - start + private - sum(size for run, size in found if run.users)
        if needed > self.room:
            return None
        self.room -= needed
        for run, size in found:
            if size < run.size:  # the rest keeps its place among the idle
                head = self._runs[run.keys[0]] = _BlockRun(run.keys[:size], size, run.users)
                run.keys, run.size = run.keys[size:], run.size - size
                self._runs[run.keys[0]], run = run, head
            self._idle.pop(run, None)
            run.users += 1
            start += size
        if start < stop:
            self._runs[keys[start]] = _BlockRun(keys[start:stop], stop - start, 1)
        self._empty -= stop - start + private
        return start, self._evict()

    def release(self, keys: Keys, stop: int, private: int, whole: int) -> None:
        """Give back keys[:stop] and `private` blocks. Of those, `whole` are full, and stay until evicted."""
        self.room += private
        self._empty += private - whole
        if whole:
            self._idle[_BlockRun((), whole, 0)] = None
        for run, size in reversed(list(self._walk(keys, 0, stop))):
            run.users -= 1
            if not run.users:
                self.room += size
                self._idle[run] = None

    def _walk(self, keys: Keys, at: int, stop: int) -> Iterator[tuple[_BlockRun, int]]:
        while at < stop and (run := self._runs.get(keys[at])):
            size = min(run.size, stop - at)
            if run.keys[size - 1] != keys[at + size - 1]:
                size = _common_length(run.keys, keys[at : at + size])
            yield run, size
            at += size

    def _evict(self) -> list[int]:
        evicted: list[int] = []
        while self._empty < 0:
            run = next(iter(self._idle))
            kept = max(run.size + self._empty, 0)
            self._empty += run.size - kept
            evicted += run.keys[kept:][::-1]
            if not kept:
                del self._idle[run]
                if run.keys:
                    del self._runs[run.keys[0]]
            run.keys, run.size = run.keys[:kept], kept
        return evicted


def _common_length(longer: Keys, keys: Keys) -> int:
    return bisect_left(range(len(keys)), True, key=lambda at: longer[at] != keys[at])
