"""A table on the device for each worker. Changes gather on the host, and go there in one launch."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from kvbus.consumer.cuda.memory import Block, Heap

_HEADER, _SLOT = 32, 16  # bytes, as in tables.cu
ENTRY_BYTES = 2 * _SLOT  # in a table that has just been sized
_SMALLEST = 64
_CHANGE = 9  # bytes


@dataclass(eq=False)
class Table:
    expected: int
    block: Block | None = None  # from its first change on
    capacity: int = 0
    claimed: int = 0  # at least as many slots as have a key once the waiting changes are in
    totals: tuple[int, int] | None = (0, 0)  # count and digest, unless they must be read again
    starved: bool = False  # memory ran out, so it has lost its entries and takes no more
    hashes: bytearray = field(default_factory=bytearray)
    marks: bytearray = field(default_factory=bytearray)


class Tables:
    def __init__(self, heap: Heap) -> None:
        self._heap, self._device = heap, heap.device
        self._waiting: dict[Table, None] = {}
        self._waiting_changes = 0
        self._batch = max(1, min(heap.scratch_size // (4 * _CHANGE), 1 << 20))
        self._next_number = 1

    def change(self, table: Table, hashes: memoryview, marks: memoryview) -> None:
        if table.starved or not marks:
            return
        try:
            self._make_room(table, len(marks))
        except MemoryError:
            self._starve(table)
        for start in range(0, len(marks), self._batch):
            if table.starved:
                return
            some = marks[start : start + self._batch]
            table.hashes += hashes[8 * start : 8 * (start + self._batch)]
            table.marks += some
            table.claimed += len(some)
            table.totals = None
            self._waiting[table] = None
            self._waiting_changes += len(some)
            if self._waiting_changes >= self._batch:
                self.flush()

    def flush(self) -> None:
        tables, count = list(self._waiting), self._waiting_changes
        if not tables:
            return
        parts, end = [], 0
        for table in tables:
            assert table.block
            end += len(table.marks)
            parts.append((table.block.ptr, table.capacity, end))
        hashes = np.frombuffer(b"".join(table.hashes for table in tables), np.uint8)
        marks = np.frombuffer(b"".join(table.marks for table in tables), np.uint8)
        for table in tables:
            self._forget_changes(table)
        try:
            parts_at, hashes_at, marks_at = self._heap.stage([np.array(parts, np.uint64), hashes, marks])
        except MemoryError:
            for table in tables:
                self._starve(table)
            return
        self._device.launch(
            "apply_changes", count, parts_at, len(parts), hashes_at, marks_at, self._next_number
        )
        self._next_number += count

    def totals(self, table: Table) -> tuple[int, int]:
        """The count and the digest. Reading them is also the occasion to shrink."""
        count, digest = self._read(table)
        if table.claimed > 4 * count and table.capacity > max(8 * count, _SMALLEST):
            with suppress(MemoryError):
                self._refit(table, count)
        return count, digest

    def empty(self, table: Table) -> None:
        self._forget_changes(table)
        self._heap.free(table.block)
        table.block, table.capacity, table.claimed, table.totals = None, 0, 0, (0, 0)

    def _read(self, table: Table) -> tuple[int, int]:
        if table.marks:
            self.flush()
        if table.totals is None:
            assert table.block
            header = np.empty(3, np.uint64)
            self._device.download(header, table.block.ptr)
            count, digest, table.claimed = header.tolist()
            table.totals = count, digest
        return table.totals

    def _make_room(self, table: Table, more: int) -> None:
        if (table.claimed + more) * 4 <= table.capacity * 3:
            return
        count, _ = self._read(table)
        # Sooner than it must, or a table near the edge would be read again for each update.
        if (table.claimed + more) * 8 > table.capacity * 5 and not table.starved:
            self._refit(table, max(count + more, table.expected))
            table.expected = 0

    def _refit(self, table: Table, entries: int) -> None:
        """`table` has just been read."""
        assert table.totals
        capacity = max(2 * entries, _SMALLEST)
        block = self._heap.allocate(_HEADER + _SLOT * capacity)
        self._device.zero(block.ptr, block.size)
        if table.block:
            self._device.launch("move_entries", table.capacity, table.block.ptr, block.ptr, capacity)
            self._heap.free(table.block)
        table.block, table.capacity, table.claimed = block, capacity, table.totals[0]

    def _starve(self, table: Table) -> None:
        self.empty(table)
        table.starved = True

    def _forget_changes(self, table: Table) -> None:
        self._waiting.pop(table, None)
        self._waiting_changes -= len(table.marks)
        table.hashes, table.marks = bytearray(), bytearray()
