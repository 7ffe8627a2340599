"""Rewrites a history of changes as the fewest that give the same cache.

This runs beside the scheduler, which needs the GIL. So the work for each page is done in numpy, which releases it,
and the loops over changes pause often.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvbus_sglang.tap.serving.messages import Change, Evicted, Held, Named, Pool, Rules, Tier

_Array = NDArray[Any]
_Item = TypeVar("_Item")

_BATCH_TOKENS = 16384
_ITEMS_BETWEEN_PAUSES = 200
_PAUSE = 0.0005  # seconds
_NOWHERE = -1


def compact(batches: Iterable[list[Change]], rules: Rules) -> Iterator[list[Change]]:
    """Yield batches that name each held page and its ancestors once, parents first, and hold them."""
    runs: list[Named] = []
    histories: dict[tuple[Pool, Tier], list[Held | Evicted]] = defaultdict(list)
    for change in _with_pauses(change for batch in batches for change in batch):
        if isinstance(change, Named):
            runs.append(change)
        elif isinstance(change, Held | Evicted):
            histories[change.pool, change.tier].append(change)

    pages = _Pages(runs, rules)
    copies: dict[tuple[Pool, Tier], _Array] = {}
    is_kept = np.zeros(len(pages.hashes), bool)
    for (pool, tier), history in histories.items():
        held = _still_held(history, counted=pool != "full")
        places = pages.locate(held)
        if len(unnamed := held[places == _NOWHERE]):  # these tell the bridge that it lacks something
            yield [Held(unnamed.tobytes(), pool, tier)]
        copies[pool, tier] = np.bincount(places[places != _NOWHERE], minlength=len(is_kept))
        is_kept |= copies[pool, tier] > 0
    pages.add_ancestors(is_kept)

    kept = np.flatnonzero(is_kept)
    step = max(_BATCH_TOKENS // rules.page, 1)
    for start in range(0, len(kept), step):
        places = kept[start : start + step]
        batch: list[Change] = [*pages.name(places)]
        for (pool, tier), counts in copies.items():
            if hashes := np.repeat(pages.hashes[places], counts[places]).tobytes():
                batch.append(Held(hashes, pool, tier))
        yield batch
        time.sleep(_PAUSE)


class _Pages:
    """Every page that has been named, in order. A page's *place* is the index at which it first comes."""

    def __init__(self, runs: list[Named], rules: Rules) -> None:
        self.hashes, lengths = _joined(runs)
        self._runs = runs
        self._rules = rules
        self._run_starts = np.cumsum(lengths) - lengths
        self._sorted, self._first_places = np.unique(self.hashes, return_index=True)

    def locate(self, hashes: _Array) -> _Array:
        if not len(self._sorted):
            return np.full(len(hashes), _NOWHERE)
        nearest = np.minimum(np.searchsorted(self._sorted, hashes), len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == hashes, self._first_places[nearest], _NOWHERE)

    def add_ancestors(self, is_kept: _Array) -> None:
        parents = np.roll(self.hashes, 1)
        parents[self._run_starts] = np.array([run.parent or 0 for run in _with_pauses(self._runs)], np.uint64)
        follows_kept = np.roll(is_kept, 1)
        follows_kept[self._run_starts] = False
        added = np.flatnonzero(is_kept & ~follows_kept)
        while len(added):
            found = self.locate(parents[added])
            added = np.unique(found[(found != _NOWHERE) & ~is_kept[found]])
            is_kept[added] = True

    def name(self, places: _Array) -> Iterator[Named]:
        """Name the pages at these places, which are in order."""
        run_numbers = np.searchsorted(self._run_starts, places, side="right") - 1
        breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(run_numbers) != 0)) + 1
        page_bytes = 4 * self._rules.page
        for begin, end in _with_pauses(pairwise([0, *breaks.tolist(), len(places)])):
            run = self._runs[run_numbers[begin]]
            first = int(places[begin] - self._run_starts[run_numbers[begin]])
            last = first + end - begin
            yield Named(
                hashes=run.hashes[8 * first : 8 * last],
                tokens=run.tokens[page_bytes * first : page_bytes * last + 4 * self._rules.lookahead],
                parent=int(self.hashes[places[begin] - 1]) if first else run.parent,
                key=run.key,
                salt=run.salt,
            )


def _still_held(history: list[Held | Evicted], *, counted: bool) -> _Array:
    """Return the hash of each copy that is left. If copies are not counted, a page's last change decides."""
    hashes, lengths = _joined(history)
    signs = np.repeat([1 if type(change) is Held else -1 for change in _with_pauses(history)], lengths)
    if not counted:
        pages, last_changes = np.unique(hashes[::-1], return_index=True)
        return pages[signs[::-1][last_changes] > 0]
    pages, numbers = np.unique(hashes, return_inverse=True)
    return np.repeat(pages, np.bincount(numbers, weights=signs).astype(np.int64).clip(min=0))


def _joined(changes: Iterable[Named | Held | Evicted]) -> tuple[_Array, _Array]:
    """Return all of their hashes, and how many each change has."""
    packed = [change.hashes for change in _with_pauses(changes)]
    lengths = np.fromiter(map(len, packed), np.int64, len(packed)) // 8
    return np.frombuffer(b"".join(packed), "<u8"), lengths


def _with_pauses(items: Iterable[_Item]) -> Iterator[_Item]:
    for number, item in enumerate(items, 1):
        yield item
        if not number % _ITEMS_BETWEEN_PAUSES:
            time.sleep(_PAUSE)
