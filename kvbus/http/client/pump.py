"""Reads the sockets of long streams in rounds, once there are many of them.

With over a thousand sockets ready, libuv goes on reading them for seconds without running a timer or a task, which
starves new requests and anything else in the process. Rounds give the rest of the event loop half of the time.
They save no CPU, but without them the router's own bridge fell behind at 1,500 streams of 50 chunks a second.
"""

import asyncio
import os
import select
from time import perf_counter

_FEWEST_STREAMS = 16  # fewer cannot starve anything
_INTERVAL = 0.005  # seconds between rounds, and so the longest that a chunk waits in an idle process
_LONGEST_ROUND = 0.02  # seconds; otherwise each stall of the event loop would be followed by another
_BATCH = 32  # sockets, that are read between two looks at the clock
_READ_SIZE = 64 << 10


class Pump:
    """Calls a protocol's methods as its transport would. Only Linux has it; elsewhere it takes no socket.

    Attributes:
        streams: How many responses are being relayed. Their exchanges keep this count.
    """

    def __init__(self) -> None:
        self.streams = 0
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._protocols: dict[int, asyncio.Protocol] = {}  # by descriptor
        self._next_round: asyncio.Handle | None = None
        self._ended_at = 0.0

    @property
    def is_worthwhile(self) -> bool:
        return self.streams >= _FEWEST_STREAMS and self._epoll is not None

    def add(self, descriptor: int, protocol: asyncio.Protocol) -> None:
        """Read a plain TCP socket whose transport is paused. The protocol must remove it when it ends."""
        assert self._epoll
        self._epoll.register(descriptor, select.EPOLLIN)
        self._protocols[descriptor] = protocol
        if not self._next_round:
            self._schedule(_INTERVAL)

    def remove(self, descriptor: int) -> None:
        if self._protocols.pop(descriptor, None) and self._epoll:
            self._epoll.unregister(descriptor)

    def close(self) -> None:
        if self._next_round:
            self._next_round.cancel()
        if self._epoll:
            self._epoll.close()
        self._epoll, self._protocols = None, {}

    def _schedule(self, delay: float) -> None:
        self._ended_at = perf_counter()
        self._next_round = asyncio.get_running_loop().call_later(delay, self._round)

    def _round(self) -> None:
        # When CPU is short, a round takes as long as all else took since the last, so that each side gets half.
        started, is_behind = perf_counter(), False
        deadline = started + min(started - self._ended_at, _LONGEST_ROUND)
        try:
            while (is_behind := self._read_batch()) and perf_counter() < deadline:
                pass
        finally:
            self._next_round = None
            if self._protocols:
                self._schedule(0 if is_behind else _INTERVAL)

    def _read_batch(self) -> bool:
        """Return whether more sockets may be ready. epoll hands them out in turn."""
        assert self._epoll
        ready, protocols = self._epoll.poll(0, _BATCH), self._protocols
        for descriptor, _ in ready:
            try:
                data = os.read(descriptor, _READ_SIZE)
            except BlockingIOError:
                continue
            except OSError as error:
                protocols[descriptor].connection_lost(error)
                continue
            if data:
                protocols[descriptor].data_received(data)
            else:
                protocols[descriptor].eof_received()
        return len(ready) == _BATCH
