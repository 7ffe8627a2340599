"""`kvbus.connect`, and the index that it returns, which a background thread keeps up to date."""

import asyncio
import os
import time
import weakref
from collections.abc import Iterable
from random import Random
from typing import Self

from kvbus import bus
from kvbus.base.hashing import canonical_hash
from kvbus.bus.in_process import InProcessLink
from kvbus.consumer.follower import MAX_MEMORY, Follower
from kvbus.consumer.ingest import TICK, TICK_UNTIL_READY, BusIngest, Ingest, InProcessIngest
from kvbus.consumer.view import View
from kvbus.net.access import Access, check
from kvbus.net.addresses import without_login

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
    return Index(BusIngest(list(dict.fromkeys(addresses)), access, follower))


def follow_in_process(link: InProcessLink, secret: bytes) -> "Index":
    """As `connect`, for a bridge on the running event loop. Use the index in `async with`, on that loop."""
    return Index(InProcessIngest(link, Follower(canonical_hash(secret), time.monotonic, Random())))


class Index(View):
    """Answers which workers hold a prompt's KV cache. Create one with `kvbus.connect`.

    Queries read this process's own copy of the workers' entries, and never wait for the network. Any thread
    or event loop may call them. Use the index in `with` or `async with`, or call `close`. It does not survive
    a fork: in a child process, its queries raise RuntimeError.
    """

    def __init__(self, ingest: Ingest) -> None:
        super().__init__(ingest.follower)
        self._ingest = ingest
        weakref.finalize(self, self._ingest.stopping.set)
        _open_followers.add(ingest.follower)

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
            self._ingest.ready.wait(min(TICK, deadline - time.monotonic()))

    async def wait_ready_async(self, timeout: float | None = None) -> None:
        """As `wait_ready`, with the same argument and errors, but without blocking the event loop."""
        deadline = _deadline(timeout)
        while self._still_waiting(deadline):
            await asyncio.sleep(TICK_UNTIL_READY)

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


def _deadline(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout


def _after_fork() -> None:
    for follower in _open_followers:
        follower.forked = True


os.register_at_fork(after_in_child=_after_fork)
