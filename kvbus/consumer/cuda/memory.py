"""Allocates the index's GPU memory, and keeps it within `max_memory`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus.consumer.cuda.device import Device, Memory

_ALIGNMENT = 16
_MOST_SCRATCH = 256 << 20


@dataclass
class Allocation:
    memory: Memory | None  # None once it is freed
    ptr: int
    size: int


class DeviceHeap:
    """Counts the bytes that are allocated, and keeps one scratch buffer for the kernels' arguments."""

    def __init__(self, device: Device, limit: int) -> None:
        self.device, self.limit, self.used = device, limit, 0
        self.scratch_size = min(limit // 8, _MOST_SCRATCH)  # the size that one launch should stay within
        self._scratch: Allocation | None = None

    def allocate(self, size: int) -> Allocation:
        if self.used + size > self.limit:
            raise MemoryError("the index is at its max_memory")
        memory = self.device.allocate(size)
        self.used += size
        return Allocation(memory, memory.ptr, size)

    def free(self, allocation: Allocation | None) -> None:
        if allocation:
            self.used -= allocation.size
            allocation.memory = None

    def stage(self, arrays: Sequence[NDArray[Any]], *spaces: int) -> list[int]:
        """Copy these arrays into the scratch buffer, and reserve spaces of these sizes after them.

        Return the device address of each array and then of each space. They are valid until the next call.
        """
        sizes = [array.nbytes for array in arrays] + list(spaces)
        *starts, total = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        if not self._scratch or self._scratch.size < total:
            self.trim(idle=True)
            self._scratch = self.allocate(max(total, min(2 * total, self.scratch_size)))
        # Each upload has a fixed cost, so the arrays are packed into one.
        packed = np.empty(starts[len(arrays)] if spaces else total, np.uint8)
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        self.device.upload(self._scratch.ptr, packed)
        return [self._scratch.ptr + start for start in starts]

    def trim(self, *, idle: bool) -> None:
        """Free the scratch memory if it is not needed, or if one huge prompt has stretched it."""
        if self._scratch and (idle or self._scratch.size > self.scratch_size):
            self.free(self._scratch)
            self._scratch = None
