"""`kvbus.connect`: a view that a thread of its own keeps up to date from the bus."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Iterable
from random import Random
from typing import Self

from kvbus import bus
from kvbus.base.hashing import canonical_hash
from kvbus.consumer.follower import MAX_MEMORY, Follower
from kvbus.consumer.view import View
from kvbus.net.access import Access, check
from kvbus.net.addresses import without_login

_TICK, _TICK_UNTIL_READY = 0.1, 0.005
_CLOSED = "the index is closed"

_open: "weakref.WeakSet[Follower]" = weakref.WeakSet()


def connect(
    address: str | Iterable[str] = bus.DEFAULT_ADDRESS,
    *,
    secret: bytes | str = b"",
    access: Access | None = None,
    max_memory: int = MAX_MEMORY,
    models: str | Iterable[str] | None = None,
    device: str = "cpu",
) -> "Index":
    """Follow one bus address or several. This returns at once: see `Index.wait_ready`."""
    return open_index(
        address, secret=secret, access=access, max_memory=max_memory, models=models, device=device
    )[0]


def open_index(
    address: str | Iterable[str],
    *,
    secret: bytes | str,
    access: Access | None,
    max_memory: int = MAX_MEMORY,
    models: str | Iterable[str] | None = None,
    device: str = "cpu",
) -> tuple["Index", Follower]:
    """As `connect`, but also return the follower.

    The router reads its workers from there, as it cannot afford `Index.workers()` on each request.
    """
    if max_memory < 1:
        raise ValueError("max_memory is in bytes, and must be positive")
    wanted = None if models is None else frozenset([models] if isinstance(models, str) else models)
    if wanted is not None and not wanted:
        raise ValueError("give at least one model, or None for all")
    access = access or Access()
    check(access, bridge=False)
    given = [address] if isinstance(address, str) else list(address)
    if not given:
        raise ValueError(f"give at least one bus address, such as {bus.DEFAULT_ADDRESS}")
    addresses = []
    for text in given:
        try:
            addresses.append(bus.parse_address(text))
        except ValueError as error:
            raise ValueError(f"{without_login(text)!r} {error}") from None
    canonical, on_device = canonical_hash(secret), None
    if device != "cpu":
        from kvbus.consumer.cuda.gpu import open_gpu
        from kvbus.consumer.cuda.index import DeviceIndex

        on_device = DeviceIndex(canonical, open_gpu(str(device)), max_memory)
    follower = Follower(canonical, time.monotonic, Random(), max_memory, on_device, wanted)
    return Index(list(dict.fromkeys(addresses)), access, follower), follower


class Index(View):
    """Made by `kvbus.connect`. Its methods are safe from any thread or event loop."""

    def __init__(self, addresses: list[str], access: Access, follower: Follower) -> None:
        super().__init__(follower)
        self._ingest = _Ingest(addresses, access, follower)
        self._ingest.start()
        weakref.finalize(self, self._ingest.stopping.set)
        _open.add(follower)

    @property
    def ready(self) -> bool:
        """Whether the bus has been reached, its bridges have answered and their snapshots are loaded."""
        self._check_process()
        return self._ingest.ready.is_set()

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until `ready`, or raise TimeoutError with the reason."""
        deadline = _deadline(timeout)
        while self._still_waiting(deadline):
            self._ingest.ready.wait(min(_TICK, deadline - time.monotonic()))

    async def wait_ready_async(self, timeout: float | None = None) -> None:
        """As `wait_ready`, for an event loop."""
        deadline = _deadline(timeout)
        while self._still_waiting(deadline):
            await asyncio.sleep(_TICK_UNTIL_READY)

    def close(self) -> None:
        """Stop following the bus. Later matches are empty."""
        if not self._follower.forked:
            self._ingest.stopping.set()
            self._ingest.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _still_waiting(self, deadline: float) -> bool:
        if self.ready:
            return False
        if time.monotonic() >= deadline or not self._ingest.is_alive():
            raise TimeoutError(f"the kvbus index is not ready: {self._ingest.problem}")
        return True

    def _scopes(self, model: str) -> tuple[str, ...]:
        scopes = super()._scopes(model)
        return ("",) if self._follower.stalled else scopes  # no model has that name

    def _why_unknown(self) -> str:
        return self._ingest.problem or super()._why_unknown()


class _Ingest(threading.Thread):
    """The only writer. It does not refer to its index, so that an abandoned one is collected and stops it."""

    def __init__(self, addresses: list[str], access: Access, follower: Follower) -> None:
        super().__init__(name="kvbus", daemon=True)
        self.ready, self.stopping = threading.Event(), threading.Event()
        self.problem: str | None = "it has only just begun to connect"
        self._addresses, self._access, self._follower = addresses, access, follower

    def run(self) -> None:
        try:
            asyncio.run(self._follow())
        finally:
            self.problem = _CLOSED
            self.ready.clear()
            self._follower.close()

    async def _follow(self) -> None:
        ends = [bus.follow(address, self._follower, self._access) for address in self._addresses]
        started = time.monotonic()
        try:
            while not self.stopping.is_set():
                self._follower.tick()
                self._judge([end.waiting_for() for end in ends])
                hurry = not self.ready.is_set() and time.monotonic() - started < 2
                await asyncio.sleep(_TICK_UNTIL_READY if hurry else _TICK)
        finally:
            await asyncio.gather(*(end.close() for end in ends))

    def _judge(self, waits: list[str | None]) -> None:
        # Once ready, an index stays so while any address answers: one worker's resync is no outage.
        if self.ready.is_set() and None in waits:
            return
        self.problem = "; ".join(filter(None, waits)) or self._follower.waiting_for()
        if self.problem:
            self.ready.clear()
        else:
            self.ready.set()


def _deadline(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout


def _after_fork() -> None:
    for follower in _open:
        follower.forked = True


os.register_at_fork(after_in_child=_after_fork)
