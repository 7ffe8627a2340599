"""Sends an operator's reset request to a bridge."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvbus import bus
from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.bus.interfaces import Peer
from kvbus.net.access import Access
from kvbus.stream import codec
from kvbus.stream.messages import Heartbeat, Reset

_TIMEOUT = 5.0


class _HeartbeatListener:
    """Keeps each worker's latest heartbeat, and the bridge that sent it."""

    models: frozenset[str] | None = None

    def __init__(self) -> None:
        self.latest: dict[str, tuple[Peer, Heartbeat]] = {}

    def receive(self, peer: Peer, payload: bytes) -> None:
        with suppress(codec.UnreadableError):
            self.latest |= {m.worker: (peer, m) for m in codec.decode(payload) if isinstance(m, Heartbeat)}

    def gone(self, peer: Peer) -> None:
        pass

    def resets(self, worker: str) -> int:
        return self.latest[worker][1].counters.get("resets", 0)


async def reset(address: str, access: Access, worker: str, adapter: str | None) -> list[str]:
    """Ask a bridge to clear one worker, or every rank of an instance, and return the workers' names.

    With `adapter`, only that adapter's blocks are cleared. This returns once the bridge has confirmed.

    Raises:
        KvbusError: The bus cannot be reached, no worker has that name, or the bridge does not confirm.
    """
    listener = _HeartbeatListener()
    transport = bus.follow(address, listener, access)
    try:
        await _wait_until_solved(transport.waiting_for)
        names = [
            name for name, (_, beat) in listener.latest.items() if worker in (name, beat.description.instance)
        ]
        if not names:
            remedy = (
                settings.suggest(worker, listener.latest) if listener.latest else "there are none on this bus"
            )
            raise KvbusError(f"no worker is named {worker!r}; {remedy}")
        before = {name: listener.resets(name) for name in names}
        for name in names:
            peer, beat = listener.latest[name]
            peer.ask(codec.encode_one(Reset(name, beat.epoch, beat.sequence, adapter)))
        silent = "the bridge did not confirm; check that its second port can be reached, and try again"
        await _wait_until_solved(
            lambda: silent if any(listener.resets(name) == before[name] for name in names) else None
        )
        return names
    finally:
        await transport.close()


async def _wait_until_solved(problem: Callable[[], str | None]) -> None:
    """Wait until `problem` returns None. On a timeout, raise what it returns as a KvbusError."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            while problem():
                await asyncio.sleep(0.01)
    except TimeoutError:
        raise KvbusError(problem()) from None
