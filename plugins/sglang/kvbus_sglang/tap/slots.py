"""Tracks which page is in each KV slot, so that freed slots can be reported as pages."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

_MOST_UNREAD = 256  # the most tensors to keep alive before copying them, when no slot has been freed

# The hashes of pages that gained slots, or None if slots were freed; and the number of pages.
_Change = tuple[Sequence[int] | None, int]


class _Copy(NamedTuple):
    changes: list[_Change]
    slots: Any  # of all those pages, on the host
    event: Any  # None if there is nothing to wait for


class SlotTracker:
    """Maps slots to pages without making the scheduler wait for the GPU.

    Slot numbers are tensors on the device. The tracker queues them with each change, copies them to the host
    together, and applies the changes in order once that copy has finished.
    """

    def __init__(self, page: int, torch: Any) -> None:
        self._page, self._torch = page, torch
        self.clear()

    def clear(self) -> None:
        self._hashes: dict[int, int] = {}
        self._changes: list[_Change] = []
        self._tensors: list[Any] = []
        self._copies: deque[_Copy] = deque()
        self._any_freed = False
        self.tokens = 0  # how many tokens have window KV

    def filled(self, slots: Any, hashes: Sequence[int]) -> None:
        self.tokens += len(hashes) * self._page
        self._changes.append((hashes, len(hashes)))
        self._tensors.append(slots)

    def freed(self, slots: Any) -> None:
        count = slots.numel()
        self.tokens -= count
        self._changes.append((None, count // self._page))
        self._tensors.append(slots)
        self._any_freed = True

    def take_freed(self) -> list[int]:
        """The pages whose slots were freed. Those of a copy that is still under way come in a later call."""
        if self._any_freed or len(self._tensors) > _MOST_UNREAD:
            self._start_copy()
        freed: list[int] = []
        while self._copies and (self._copies[0].event is None or self._copies[0].event.query()):
            copy = self._copies.popleft()
            slots = iter(copy.slots.numpy()[:: self._page].tolist())
            for hashes, count in copy.changes:
                if hashes is None:
                    freed += map(self._hashes.pop, islice(slots, count))
                else:
                    self._hashes.update(zip(islice(slots, count), hashes, strict=True))
        return freed

    def _start_copy(self) -> None:
        slots, event = self._torch.cat(self._tensors), None
        if not slots.is_cpu:
            event = self._torch.get_device_module(slots.device).Event()
            slots = slots.to("cpu", non_blocking=True)
            event.record()
        self._copies.append(_Copy(self._changes, slots, event))
        self._changes, self._tensors, self._any_freed = [], [], False
