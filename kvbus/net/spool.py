"""Holds the messages that have arrived on a socket but cannot be handled yet, up to a number of bytes.

ZMQ bounds its own queues only in messages, whose size varies a thousandfold. So each socket's queue is kept
short, and a burst waits here instead.
"""

import ctypes
import threading
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

MOST_BYTES = 64 << 20
_OVERHEAD = 256  # bytes that a message takes beyond its frames
_WORTH_RETURNING = 8 << 20

Item = TypeVar("Item")  # a message, or a run of them


class _Usage(threading.local):
    """The bytes in all the spools of one thread, which is one bridge or one consumer."""

    now = peak = 0


_usage = _Usage()


class Spool(Generic[Item]):
    def __init__(self) -> None:
        self.bytes = 0
        self._items: deque[tuple[Item, int]] = deque()

    @property
    def has_room(self) -> bool:
        """Whether this thread's spools are together below the limit."""
        return _usage.now < MOST_BYTES

    def put(self, item: Item, size: int) -> None:
        self._items.append((item, size))
        self._count(size)

    def take(self) -> Item:
        item, size = self._items.popleft()
        self._count(-size)
        return item

    def clear(self) -> None:
        self._items.clear()
        self._count(-self.bytes)

    def _count(self, change: int) -> None:
        self.bytes += change
        now = _usage.now = _usage.now + change
        if now > _usage.peak:
            _usage.peak = now
        elif not now and _usage.peak > _WORTH_RETURNING:
            _usage.peak = 0
            _return_free_memory()


def size_of(frames: list[bytes]) -> int:
    """The bytes that one message takes."""
    return sum(map(len, frames)) + _OVERHEAD


def _return_free_memory() -> None:
    """glibc keeps the memory of a burst of small allocations unless it is asked to give it back."""
    with suppress(AttributeError):  # other C libraries lack this function
        ctypes.CDLL(None).malloc_trim(0)
