"""`kvbus.connect`, and the index that it returns, which a background thread keeps up to date."""

import asyncio
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import AsyncExitStack
from random import Random
from typing import Self

from kvbus import bus
from kvbus.base.hashing import canonical_hash
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.consumer.follower import MAX_MEMORY, Follower
from kvbus.consumer.view import View
from kvbus.net import descriptors
from kvbus.net.access import Access, check
from kvbus.net.addresses import without_login

log = logging.getLogger("kvbus")

_TICK, _TICK_UNTIL_READY = 0.1, 0.005
_RESTART_DELAY = 0.5
_LOOP_DESCRIPTORS = 3
_CLOSED = "the index is closed"

_open_followers: "weakref.WeakSet[Follower]" = weakref.WeakSet()


def connect(
    address: str | Iterable[str] = bus.DEFAULT_ADDRESS,
    *,
    secret: bytes | str = b"",
    access: Access | None = None,
    max_memory: int = MAX_MEMORY,
    models: str | Iterable[str] | None = None,
    device: str = "cpu",
) -> "Index":
    """Start following one or more bus addresses, and return an index of their workers' caches.

    This returns at once, and the index fills in the background. Call `Index.wait_ready` to wait for it.

    Args:
        address: A bridge's `tcp://` address, a `nats://` or `tls://` address of NATS, or a list of these.
        secret: The secret that the bridges hash with. A bridge with another secret never matches.
        access: The keys, certificates or credentials that the bus needs, if any.
        max_memory: The bytes that the index may use. Beyond that, the largest workers are "shed": they match
            nothing until there is room again.
        models: The model or models to follow, as in `WorkerStatus.model`. None follows them all.
        device: Where to keep the index: "cpu", "cuda", or a numbered GPU such as "cuda:1".

    Raises:
        ValueError: An address or `device` is malformed, a list is empty, or `max_memory` is not positive.
        KvbusError: `access` is incomplete or names a file that cannot be used, or the GPU cannot be used.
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
    return Index(list(dict.fromkeys(addresses)), access, follower)


class Index(View):
    """Answers which workers hold a prompt's KV cache. Create one with `kvbus.connect`.

    Queries read this process's own copy of the workers' entries, and never wait for the network. Any thread
    or event loop may call them. Use the index in `with` or `async with`, or call `close`. It does not survive
    a fork: in a child process, its queries raise RuntimeError.
    """

    def __init__(self, addresses: list[str], access: Access, follower: Follower) -> None:
        super().__init__(follower)
        self._ingest = _IngestThread(addresses, access, follower)
        self._ingest.start()
        weakref.finalize(self, self._ingest.stopping.set)
        _open_followers.add(follower)

    @property
    def ready(self) -> bool:
        """Whether the bus has been reached, its bridges have answered and their snapshots have arrived.

        Once it is true, it stays true for as long as any one of the addresses answers.
        """
        self._check_not_forked()
        return self._ingest.ready.is_set()

    def wait_ready(self, timeout: float | None = None) -> None:
        """Block until the index is `ready`.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out, or the index is closed. The message says what it was waiting for.
            RuntimeError: The index was created before this process forked.
        """
        deadline = _deadline(timeout)
        while self._still_waiting(deadline):
            self._ingest.ready.wait(min(_TICK, deadline - time.monotonic()))

    async def wait_ready_async(self, timeout: float | None = None) -> None:
        """As `wait_ready`, with the same argument and errors, but without blocking the event loop."""
        deadline = _deadline(timeout)
        while self._still_waiting(deadline):
            await asyncio.sleep(_TICK_UNTIL_READY)

    def close(self) -> None:
        """Stop following the bus, and wait for the background thread to end. Later matches are empty."""
        if not self.follower.forked:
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

    def _resolve_model(self, model: str) -> tuple[str, ...]:
        models = super()._resolve_model(model)
        # A stalled index may be out of date, so it matches under the empty name, which no model has.
        return ("",) if self.follower.stalled else models

    def _unknown_model_hint(self) -> str:
        return self._ingest.problem or super()._unknown_model_hint()


class _IngestThread(threading.Thread):
    """Reads the bus and drives the follower. It is the only thread that writes to the index.

    It holds no reference to its `Index`, so an abandoned index is garbage-collected, which stops the thread.
    """

    def __init__(self, addresses: list[str], access: Access, follower: Follower) -> None:
        super().__init__(name="kvbus", daemon=True)
        self.ready, self.stopping = threading.Event(), threading.Event()
        self.problem: str | None = "it has only just begun to connect"
        self._addresses, self._access, self._follower = addresses, access, follower

    def run(self) -> None:
        """Follow the bus until told to stop. After any failure, start again with an empty index."""
        failures = Throttle()
        try:
            while not self.stopping.is_set():
                try:
                    descriptors.require_free(_LOOP_DESCRIPTORS)  # a loop that is half made prints tracebacks
                    with asyncio.Runner() as runner:
                        runner.run(self._follow())
                except Exception as error:
                    cause = getattr(error, "strerror", None) or type_and_place(error)
                    self._empty(f"the index could not follow the bus ({cause}), and is starting again")
                    if failures.allows(cause, time.monotonic()):
                        log.warning("%s", self.problem)
                    self.stopping.wait(_RESTART_DELAY)
        finally:
            self._follower.abandoned = not self.stopping.is_set()
            self._empty("its thread has died" if self._follower.abandoned else _CLOSED)

    def _empty(self, problem: str) -> None:
        self.problem = problem
        self.ready.clear()
        self._follower.close()

    async def _follow(self) -> None:
        async with AsyncExitStack() as stack:
            transports = []
            stream_key = self._follower.canonical.stream_key
            self._follower.call_soon = asyncio.get_running_loop().call_soon_threadsafe
            for address in self._addresses:
                transports.append(bus.follow(address, self._follower, self._access, stream_key=stream_key))
                stack.push_async_callback(transports[-1].close)
            started = time.monotonic()
            while not self.stopping.is_set():
                self._follower.tick()
                self._update_readiness([transport.waiting_for() for transport in transports])
                poll_fast = not self.ready.is_set() and time.monotonic() - started < 2
                await asyncio.sleep(_TICK_UNTIL_READY if poll_fast else _TICK)

    def _update_readiness(self, problems: list[str | None]) -> None:
        # One worker's resync is not an outage, so a ready index stays ready while any address answers.
        if self.ready.is_set() and None in problems:
            return
        self.problem = "; ".join(filter(None, problems)) or self._follower.waiting_for()
        if self.problem:
            self.ready.clear()
        else:
            self.ready.set()


def _deadline(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout


def _after_fork() -> None:
    for follower in _open_followers:
        follower.forked = True


os.register_at_fork(after_in_child=_after_fork)
