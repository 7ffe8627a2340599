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

    def __init__(self, slots_per_page: int, torch: Any) -> None:
        self._slots_per_page, self._torch = slots_per_page, torch
        self.clear()

    def clear(self) -> None:
        self._hashes: dict[int, int] = {}
        self._changes: list[_Change] = []
        self._tensors: list[Any] = []
        self._copies: deque[_Copy] = deque()
        self._any_freed = False
        self.count = 0  # the slots that are in use

    def filled(self, slots: Any, hashes: Sequence[int]) -> None:
        self.count += len(hashes) * self._slots_per_page
        self._changes.append((hashes, len(hashes)))
        self._tensors.append(slots)

    def freed(self, slots: Any) -> None:
        count = slots.numel()
        self.count -= count
        self._changes.append((None, count // self._slots_per_page))
        self._tensors.append(slots)
        self._any_freed = True

    def take_freed(self) -> list[int]:
        """The pages whose slots were freed. Those of a copy that is still under way come in a later call."""
        if self._any_freed or len(self._tensors) > _MOST_UNREAD:
            self._start_copy()
        freed: list[int] = []
        while self._copies and (self._copies[0].event is None or self._copies[0].event.query()):
            copy = self._copies.popleft()
            slots = iter(copy.slots.numpy()[:: self._slots_per_page].tolist())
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


class HostSlotTracker:
    """Maps the slots of a host pool to pages. Their numbers are on the host, so they can be read at once."""

    def __init__(self, slots_per_page: int) -> None:
        self._slots_per_page = slots_per_page
        self.clear()

    def clear(self) -> None:
        self._hashes: dict[int, int] = {}
        self._gained: list[int] = []
        self._lost: list[int] = []

    @property
    def count(self) -> int:
        """The slots that are in use."""
        return len(self._hashes) * self._slots_per_page

    def filled(self, slots: Any, hashes: Sequence[int]) -> None:
        self._hashes.update(zip(slots.tolist()[:: self._slots_per_page], hashes, strict=True))
        self._gained += hashes

    def freed(self, slots: Any) -> None:
        self._lost += map(self._hashes.pop, slots.tolist()[:: self._slots_per_page])

    def take_changes(self) -> tuple[list[int], list[int]]:
        """Return the pages that have gained slots since the last call, and those that have lost them."""
        changes, self._gained, self._lost = (self._gained, self._lost), [], []
        return changes
