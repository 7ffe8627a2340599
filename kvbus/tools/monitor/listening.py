"""The messages on a bus, as they come."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvbus import bus
from kvbus.base.errors import KvbusError
from kvbus.bus.interfaces import Peer
from kvbus.net.access import Access
from kvbus.stream import codec
from kvbus.stream.messages import Message

_PATIENCE = 5.0
_TURN = 0.1


class Listening:
    models: frozenset[str] | None = None

    def __init__(self, address: str, access: Access) -> None:
        self._heard: list[Message] = []
        self._arrived = asyncio.Event()
        self._unreadable: str | None = None
        self.end = bus.follow(address, self, access)

    @property
    def problem(self) -> str | None:
        return self._unreadable or self.end.waiting_for()

    async def take(self) -> list[Message]:
        """What has arrived since the last call. It waits only a moment for something."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TURN):  # in Python 3.11, wait_for can swallow a cancellation
                await self._arrived.wait()
        self._arrived.clear()
        heard, self._heard = self._heard, []
        return heard

    def receive(self, peer: Peer, payload: bytes) -> None:
        try:
            self._heard += codec.decode(payload)
            self._unreadable = None
        except codec.UnreadableError as error:
            self._unreadable = f"{peer.name}: {error}"
        self._arrived.set()

    def gone(self, peer: Peer) -> None:
        pass


@asynccontextmanager
async def listen(address: str, access: Access) -> AsyncIterator[Listening]:
    """A bus that does not answer at the start is a KvbusError. Later it is only a `problem`."""
    listening = Listening(address, access)
    try:
        try:
            async with asyncio.timeout(_PATIENCE):
                while listening.problem:
                    await asyncio.sleep(_TURN / 10)
        except TimeoutError:
            raise KvbusError(listening.problem) from None
        yield listening
    finally:
        await listening.end.close()
