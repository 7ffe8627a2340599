"""An operator's request to a bridge."""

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

_PATIENCE = 5.0


class _Heartbeats:
    """The latest of each worker."""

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
    """Clear a worker, or all the ranks of an engine. Gives their names once the bridge has done so."""
    heard = _Heartbeats()
    end = bus.follow(address, heard, access)
    try:
        await _until(end.waiting_for)
        names = [
            name for name, (_, beat) in heard.latest.items() if worker in (name, beat.description.instance)
        ]
        if not names:
            remedy = settings.suggest(worker, heard.latest) if heard.latest else "there are none on this bus"
            raise KvbusError(f"no worker is named {worker!r}; {remedy}")
        before = {name: heard.resets(name) for name in names}
        for name in names:
            peer, beat = heard.latest[name]
            peer.ask(codec.encode_one(Reset(name, beat.epoch, beat.sequence, adapter)))
        silent = "the bridge did not confirm; check that its second port can be reached, and try again"
        await _until(lambda: silent if any(heard.resets(name) == before[name] for name in names) else None)
        return names
    finally:
        await end.close()


async def _until(problem: Callable[[], str | None]) -> None:
    try:
        async with asyncio.timeout(_PATIENCE):
            while problem():
                await asyncio.sleep(0.01)
    except TimeoutError:
        raise KvbusError(problem()) from None
