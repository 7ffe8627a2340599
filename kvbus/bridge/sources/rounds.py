"""Reads all the engines' sockets that have data in one round, so that one wake-up serves many messages."""

import asyncio
import selectors
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

from kvbus.bridge.events.pacing import Pacing

Read: TypeAlias = Callable[[], int]
"""Reads one socket, and returns the mean size of the messages that it found, or 0 if there were none."""

_SHORTEST_TIMER = (
    0.0005  # seconds; uvloop rounds to milliseconds, so a shorter one would fire at once, again and again
)

_by_loop: dict[asyncio.AbstractEventLoop, "_Rounds"] = {}


def watch(descriptor: int, read: Read, after_round: Callable[[], None]) -> None:
    """Have `read` called on the running loop whenever the socket is readable. Raises OSError.

    `after_round` is called once at the end of such a round, however many sockets share it.
    """
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        _by_loop[loop] = _Rounds(loop)
    _by_loop[loop].selector.register(descriptor, selectors.EVENT_READ, (read, after_round))


def unwatch(descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
    selector = _by_loop[loop].selector
    selector.unregister(descriptor)
    if not selector.get_map():
        _by_loop.pop(loop).close()


def read_now() -> None:
    """Bring the running loop's next round forward, if any socket has data."""
    if (rounds := _by_loop.get(asyncio.get_running_loop())) and rounds.selector.select(0):
        rounds.read_round()


class _Rounds:
    """A round starts as soon as there is data, unless small messages keep coming. They then wait in the kernel."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.selector = selectors.DefaultSelector()
        self._loop = loop
        self._descriptor = self.selector.fileno()
        self._pacing = Pacing()
        self._timer: asyncio.TimerHandle | None = None  # set while the loop does not watch the selector
        self._is_closed = False
        loop.add_reader(self._descriptor, self.read_round)

    def close(self) -> None:
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._descriptor)
        self.selector.close()

    def read_round(self) -> None:
        if self._timer:
            self._timer.cancel()
        started, size = monotonic(), 0
        try:
            ready = [key.data for key, _ in self.selector.select(0)]
            for read, _ in ready:
                size = max(size, read())
            for after_round in {after_round for _, after_round in ready}:
                after_round()
        finally:
            self._pacing.handled(size, started)
            if not self._is_closed:
                self._await_round(self._pacing.delay(monotonic()))

    def _await_round(self, delay: float) -> None:
        if delay >= _SHORTEST_TIMER:
            if not self._timer:
                self._loop.remove_reader(self._descriptor)
            self._timer = self._loop.call_later(delay, self.read_round)
        elif self._timer:
            self._timer = None
            self._loop.add_reader(self._descriptor, self.read_round)
