"""A hash table on the GPU for each worker. Changes are collected on the host, and applied in one launch."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from kvbus.consumer.cuda.memory import Allocation, DeviceHeap

_HEADER, _SLOT = 32, 16  # bytes, as in tables.cu
ENTRY_BYTES = 2 * _SLOT  # in a table that has just been sized
_SMALLEST = 64
_CHANGE_BYTES = 9  # a hash and a mark


@dataclass(eq=False)
class DeviceTable:
    """The host's record of one worker's table, with the changes that have not been sent to the GPU yet."""

    expected: int  # the entries to make room for when it is first sized
    allocation: Allocation | None = None  # None until its first change
    capacity: int = 0
    claimed: int = 0  # an upper bound on the slots in use once the waiting changes are applied
    totals: tuple[int, int] | None = (0, 0)  # count and digest; None if the GPU has newer ones
    out_of_memory: bool = False  # if so, it has lost its entries and takes no more
    hashes: bytearray = field(default_factory=bytearray)
    marks: bytearray = field(default_factory=bytearray)


class DeviceTables:
    """Sizes all the workers' tables, and sends their changes to the GPU in batches."""

    def __init__(self, heap: DeviceHeap) -> None:
        self._heap, self._device = heap, heap.device
        self._waiting: dict[DeviceTable, None] = {}
        self._waiting_changes = 0
        self._batch = max(1, min(heap.scratch_size // (4 * _CHANGE_BYTES), 1 << 20))
        self._next_number = 1

    def change(self, table: DeviceTable, hashes: memoryview, marks: memoryview) -> None:
        if table.out_of_memory or not marks:
            return
        try:
            self._make_room(table, len(marks))
        except MemoryError:
            self._abandon(table)
        for start in range(0, len(marks), self._batch):
            if table.out_of_memory:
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
            assert table.allocation
            end += len(table.marks)
            parts.append((table.allocation.ptr, table.capacity, end))
        hashes = np.frombuffer(b"".join(table.hashes for table in tables), np.uint8)
        marks = np.frombuffer(b"".join(table.marks for table in tables), np.uint8)
        for table in tables:
            self._forget_changes(table)
        try:
            parts_at, hashes_at, marks_at = self._heap.stage([np.array(parts, np.uint64), hashes, marks])
        except MemoryError:
            for table in tables:
                self._abandon(table)
            return
        self._device.launch(
            "apply_changes", count, parts_at, len(parts), hashes_at, marks_at, self._next_number
        )
        self._next_number += count

    def totals(self, table: DeviceTable) -> tuple[int, int]:
        """Return the table's count and digest. If most of its entries are gone, also shrink it."""
        count, digest = self._read(table)
        if table.claimed > 4 * count and table.capacity > max(8 * count, _SMALLEST):
            with suppress(MemoryError):
                self._resize(table, count)
        return count, digest

    def empty(self, table: DeviceTable) -> None:
        self._forget_changes(table)
        self._heap.free(table.allocation)
        table.allocation, table.capacity, table.claimed, table.totals = None, 0, 0, (0, 0)

    def _read(self, table: DeviceTable) -> tuple[int, int]:
        if table.marks:
            self.flush()
        if table.totals is None:
            assert table.allocation
            header = np.empty(3, np.uint64)
            self._device.download(header, table.allocation.ptr)
            count, digest, table.claimed = header.tolist()
            table.totals = count, digest
        return table.totals

    def _make_room(self, table: DeviceTable, more: int) -> None:
        if (table.claimed + more) * 4 <= table.capacity * 3:
            return
        count, _ = self._read(table)
        # Resize before it is necessary. Otherwise a nearly full table would be read back for every update.
        if (table.claimed + more) * 8 > table.capacity * 5 and not table.out_of_memory:
            self._resize(table, max(count + more, table.expected))
            table.expected = 0

    def _resize(self, table: DeviceTable, entries: int) -> None:
        """Move the table to one sized for this many entries. Its totals must have just been read."""
        assert table.totals
        capacity = max(2 * entries, _SMALLEST)
        allocation = self._heap.allocate(_HEADER + _SLOT * capacity)
        self._device.zero(allocation.ptr, allocation.size)
        if table.allocation:
            self._device.launch(
                "move_entries", table.capacity, table.allocation.ptr, allocation.ptr, capacity
            )
            self._heap.free(table.allocation)
        table.allocation, table.capacity, table.claimed = allocation, capacity, table.totals[0]

    def _abandon(self, table: DeviceTable) -> None:
        self.empty(table)
        table.out_of_memory = True

    def _forget_changes(self, table: DeviceTable) -> None:
        self._waiting.pop(table, None)
        self._waiting_changes -= len(table.marks)
        table.hashes, table.marks = bytearray(), bytearray()
