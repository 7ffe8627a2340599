"""The index's GPU memory, under its cap."""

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
class Block:
    memory: Memory | None  # None once it is freed
    ptr: int
    size: int


class Heap:
    def __init__(self, device: Device, limit: int) -> None:
        self.device, self.limit, self.used = device, limit, 0
        self.scratch_size = min(limit // 8, _MOST_SCRATCH)  # what one step of work should keep to
        self._scratch: Block | None = None

    def allocate(self, size: int) -> Block:
        if self.used + size > self.limit:
            raise MemoryError("the index is at its max_memory")
        memory = self.device.allocate(size)
        self.used += size
        return Block(memory, memory.ptr, size)

    def free(self, block: Block | None) -> None:
        if block:
            self.used -= block.size
            block.memory = None

    def stage(self, arrays: Sequence[NDArray[Any]], *spaces: int) -> list[int]:
        """Where these arrays now are on the device, and then spaces of these sizes, until the next call."""
        sizes = [array.nbytes for array in arrays] + list(spaces)
        *starts, total = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        if not self._scratch or self._scratch.size < total:
            self.trim(idle=True)
            self._scratch = self.allocate(max(total, min(2 * total, self.scratch_size)))
        packed = np.empty(starts[len(arrays)] if spaces else total, np.uint8)  # one copy, as each has a cost
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        self.device.upload(self._scratch.ptr, packed)
        return [self._scratch.ptr + start for start in starts]

    def trim(self, *, idle: bool) -> None:
        """Free the scratch memory if it is not needed, or if one huge prompt has stretched it."""
        if self._scratch and (idle or self._scratch.size > self.scratch_size):
            self.free(self._scratch)
            self._scratch = None
