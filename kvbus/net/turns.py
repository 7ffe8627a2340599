"""Handles a socket's messages in short turns, so that a busy socket cannot hold up its event loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Generic

from kvbus.net import spool
from kvbus.net.spool import Item

TURN = 0.002  # seconds for which one socket is read before the others get a turn
_PAUSE = 0.005  # seconds between checks on whether a paused reader may go on


class TurnTaker(ABC, Generic[Item]):
    """Calls `handle` with each message, or each run of them, on the running event loop. A subclass reads the socket.

    Messages that cannot be handled in one turn wait in a `Spool`. When that is full, they stay in the socket.

    Args:
        handle: What to do with each.
        before_reading: Called at the start of each turn. `Subscriber` uses it to learn of a broken connection
            before it delivers any more messages.
        paused: Asked at the start of each turn. While it returns True, no message is handled.
        on_overflow: For a socket whose own queue has no bound. It is always emptied into the spool, and this is
            called when that holds too much.
    """

    def __init__(
        self,
        handle: Callable[[Item], None],
        before_reading: Callable[[], None] | None = None,
        *,
        paused: Callable[[], bool] | None = None,
        on_overflow: Callable[[], None] | None = None,
    ) -> None:
        self._handle, self._before_reading = handle, before_reading
        self._paused, self._on_overflow = paused, on_overflow
        self._loop = asyncio.get_running_loop()
        self._open = True
        self._spool = spool.Spool[Item]()
        self._busy_since: float | None = None
        self._next_turn: asyncio.Handle | None = None

    @abstractmethod
    def _received(self) -> Iterator[Item]:
        """The messages that are in the socket now. The caller may stop early, and loses none by that."""

    @abstractmethod
    def _is_readable(self) -> bool:
        """Whether the socket may have more."""

    @abstractmethod
    def _size_of(self, item: Item) -> int:
        """The bytes that it takes in the spool."""

    @property
    def backlog(self) -> float:
        """For how many seconds there have been more messages than could be read."""
        return 0.0 if self._busy_since is None else monotonic() - self._busy_since

    def drain(self) -> None:
        """Handle the waiting messages for one turn, and schedule another turn if some are left."""
        if self._next_turn:
            self._next_turn.cancel()
            self._next_turn = None
        if self._before_reading and self._open:
            self._before_reading()
        started, handle = monotonic(), self._handle
        if self._open and self._paused and self._paused():
            self._fill_spool()
            if self._open and (self._spool.bytes or self._is_readable()):
                self._busy_since = self._busy_since or started
                self._next_turn = self._next_turn or self._loop.call_later(_PAUSE, self.drain)
            return
        # libzmq's descriptor is edge-triggered: it will not signal again until the socket has been emptied.
        try:
            for item in self._spooled_and_received() if self._spool.bytes else self._received():
                handle(item)
                if monotonic() - started > TURN:
                    self._busy_since = self._busy_since or started
                    self._fill_spool()
                    self._drain_soon()
                    return
            self._busy_since = None
        except Exception:
            self._drain_soon()
            raise

    def _drain_soon(self) -> None:
        self._next_turn = self._next_turn or self._loop.call_soon(self.drain)

    def _spooled_and_received(self) -> Iterator[Item]:
        while self._spool.bytes:
            yield self._spool.take()
        yield from self._received()

    def _fill_spool(self) -> None:
        deadline, received = monotonic() + TURN, self._received()
        while self._on_overflow or (self._spool.has_room and monotonic() < deadline):
            if not (item := next(received, None)):
                return
            is_full = self._spool.bytes > spool.MOST_BYTES
            self._spool.put(item, self._size_of(item))
            if is_full and self._on_overflow:
                self._on_overflow()
                return
