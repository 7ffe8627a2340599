"""The tap's own record of the radix tree: the changes that would build it again.

The tree itself cannot give a snapshot. It changes in every step, so the scheduler would have to stop for the
whole of a walk, and the Rust tree gives each page's tokens as Python objects.
"""

import threading
from collections.abc import Callable, Iterator
from itertools import islice

from kvbus_sglang.tap.serving.compaction import compact
from kvbus_sglang.tap.serving.messages import Change, Cleared, Named, Rules

LEAST_TO_COMPACT = 64 << 10  # bytes
_PART = 256 << 10  # bytes in each part of a snapshot
_CHANGE_OVERHEAD = 200  # bytes


class Journal:
    """Batches are only ever appended, so a snapshot is taken by noting their number.

    Whenever the journal has doubled, a thread compacts it. Its memory thus stays in proportion to the tree's.

    Args:
        on_error: Called on that thread if it fails.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._lock = threading.Lock()
        self._is_compacting = False
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._batches: list[list[Change]] = []
            self._compacted_bytes = 0
            self._added_bytes = 0

    def append(self, changes: list[Change], rules: Rules) -> None:
        if clears := [place for place, change in enumerate(changes) if type(change) is Cleared]:
            self.clear()
            changes = changes[clears[-1] + 1 :]
        with self._lock:
            self._batches.append(changes)
            self._added_bytes += _size_of(changes)
            if self._is_compacting or self._added_bytes < max(self._compacted_bytes, LEAST_TO_COMPACT):
                return
            self._is_compacting = True
            self._added_bytes = 0
            arguments = self._batches, len(self._batches), rules
        threading.Thread(target=self._compact, args=arguments, name="kvbus-compaction", daemon=True).start()

    def snapshot(self) -> Iterator[list[Change]]:
        """Return the journal as it is now, in parts that any thread may read later."""
        with self._lock:
            return _in_parts(islice(self._batches, len(self._batches)))

    def _compact(self, batches: list[list[Change]], count: int, rules: Rules) -> None:
        try:
            compacted = list(compact(islice(batches, count), rules))
            size = sum(map(_size_of, compacted))
        except Exception as error:
            self._on_error(error)
            return
        with self._lock:
            self._is_compacting = False
            if self._batches is batches:  # or else the cache has been emptied meanwhile
                self._batches = compacted + batches[count:]
                self._compacted_bytes = size


def _in_parts(batches: Iterator[list[Change]]) -> Iterator[list[Change]]:
    """Join whole batches, so that a page's name stays with its hold."""
    part: list[Change] = []
    size = 0
    for batch in batches:
        part += batch
        size += _size_of(batch)
        if size >= _PART:
            yield part
            part = []
            size = 0
    yield part


def _size_of(changes: list[Change]) -> int:
    size = _CHANGE_OVERHEAD * len(changes)
    for change in changes:
        if not isinstance(change, Cleared):
            size += len(change.hashes) + (len(change.tokens) if type(change) is Named else 0)
    return size
