"""Drives a follower: in a thread that reads the bus, or on the event loop of a bridge in this process."""

import asyncio
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial

from kvbus import bus
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.bus.in_process import InProcessLink
from kvbus.bus.interfaces import ConsumerTransport, Listener
from kvbus.consumer.follower import Follower
from kvbus.net import descriptors
from kvbus.net.access import Access

log = logging.getLogger("kvbus")

TICK, TICK_UNTIL_READY = 0.1, 0.005
_RESTART_DELAY = 0.5
_LOOP_DESCRIPTORS = 3
_CLOSED = "the index is closed"


class Ingest(ABC):
    """The only writer of an index. It starts at once, and after any failure it starts again with an empty index.

    It holds no reference to its `Index`, so an abandoned index is garbage-collected, which sets `stopping`.
    """

    def __init__(
        self, follower: Follower, openers: Sequence[Callable[[Listener], ConsumerTransport]]
    ) -> None:
        self.follower = follower
        self.ready, self.stopping = threading.Event(), threading.Event()
        self.problem: str | None = "it has only just begun to connect"
        self._openers = openers
        self._failures = Throttle()

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def join(self) -> None:
        """Wait for the end, once `stopping` is set. Call this in another thread than the follower's."""

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = getattr(error, "strerror", None) or type_and_place(error)
            self._empty(f"the index could not follow the bus ({cause}), and is starting again")
            if self._failures.allows(cause, time.monotonic()):
                log.warning("%s", self.problem)

    def _end(self) -> None:
        self.follower.abandoned = not self.stopping.is_set()
        self._empty("its thread has died" if self.follower.abandoned else _CLOSED)

    def _empty(self, problem: str) -> None:
        self.problem = problem
        self.ready.clear()
        self.follower.close()

    async def _follow(self) -> None:
        async with AsyncExitStack() as stack:
            transports = []
            self.follower.call_soon = asyncio.get_running_loop().call_soon_threadsafe
            for open_transport in self._openers:
                transports.append(open_transport(self.follower))
                stack.push_async_callback(transports[-1].close)
            started = time.monotonic()
            while not self.stopping.is_set():
                self.follower.tick()
                self._update_readiness([transport.waiting_for() for transport in transports])
                poll_fast = not self.ready.is_set() and time.monotonic() - started < 2
                await asyncio.sleep(TICK_UNTIL_READY if poll_fast else TICK)

    def _update_readiness(self, problems: list[str | None]) -> None:
        # One worker's resync is not an outage, so a ready index stays ready while any address answers.
        if self.ready.is_set() and None in problems:
            return
        self.problem = "; ".join(filter(None, problems)) or self.follower.waiting_for()
        if self.problem:
            self.ready.clear()
        else:
            self.ready.set()


class BusIngest(Ingest):
    """Follows bus addresses, in a thread of its own."""

    def __init__(self, addresses: list[str], access: Access, follower: Follower) -> None:
        key = follower.canonical.stream_key
        openers = [partial(bus.follow, address, access=access, stream_key=key) for address in addresses]
        super().__init__(follower, openers)
        self._thread = threading.Thread(target=self._run, name="kvbus", daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self.stopping.is_set():
                with self._surviving():
                    descriptors.require_free(_LOOP_DESCRIPTORS)  # a loop that is half made prints tracebacks
                    with asyncio.Runner() as runner:
                        runner.run(self._follow())
                self.stopping.wait(_RESTART_DELAY)
        finally:
            self._end()


class InProcessIngest(Ingest):
    """Follows a bridge on the running event loop, so that each flush changes the answers before the loop goes on."""

    def __init__(self, link: InProcessLink, follower: Follower) -> None:
        super().__init__(follower, [link.follow])
        self._ended = threading.Event()
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._ended.set())

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def join(self) -> None:
        self._ended.wait()

    async def _run(self) -> None:
        try:
            while not self.stopping.is_set():
                with self._surviving():
                    await self._follow()
                    return
                await asyncio.sleep(_RESTART_DELAY)
        finally:
            self._end()
