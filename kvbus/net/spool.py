"""Holds the messages that have arrived on a socket but cannot be handled yet, up to a number of bytes.

ZMQ bounds its own queues only in messages, whose size varies a thousandfold. So each socket's queue is kept
short, and a burst waits here instead.
"""

import ctypes
import threading
from collections import deque
from contextlib import suppress

MOST_BYTES = 64 << 20
_OVERHEAD = 256  # bytes that a message takes beyond its frames
_WORTH_RETURNING = 8 << 20


class _Usage(threading.local):
    """The bytes in all the spools of one thread, which is one bridge or one consumer."""

    now = peak = 0


_usage = _Usage()


class Spool:
    def __init__(self) -> None:
        self.bytes = 0
        self._messages: deque[list[bytes]] = deque()

    @property
    def has_room(self) -> bool:
        """Whether this thread's spools are together below the limit."""
        return _usage.now < MOST_BYTES

    def put(self, frames: list[bytes]) -> None:
        self._messages.append(frames)
        self._count(_size(frames))

    def take(self) -> list[bytes]:
        frames = self._messages.popleft()
        self._count(-_size(frames))
        return frames

    def clear(self) -> None:
        self._messages.clear()
        self._count(-self.bytes)

    def _count(self, change: int) -> None:
        self.bytes += change
        now = _usage.now = _usage.now + change
        if now > _usage.peak:
            _usage.peak = now
        elif not now and _usage.peak > _WORTH_RETURNING:
            _usage.peak = 0
            _return_free_memory()


def _size(frames: list[bytes]) -> int:
    return sum(map(len, frames)) + _OVERHEAD


def _return_free_memory() -> None:
    """glibc keeps the memory of a burst of small allocations unless it is asked to give it back."""
    with suppress(AttributeError):  # other C libraries lack this function
        ctypes.CDLL(None).malloc_trim(0)
