"""The messages on a bus, as they come, for the monitors and for an operator's commands."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvbus import bus
from kvbus.base.errors import KvbusError
from kvbus.base.hashing import canonical_hash
from kvbus.bus.interfaces import Peer
from kvbus.net.access import Access
from kvbus.net.waiting import wait_until
from kvbus.stream import codec
from kvbus.stream.messages import Heartbeat, Message

_CONNECT_TIMEOUT = 5.0  # seconds
_LONGEST_WAIT = 0.1  # seconds


class BusListener:
    """Decodes and queues every message on a bus, without building an index.

    Attributes:
        bridges: The bridge that last sent a heartbeat of each worker.
    """

    models: frozenset[str] | None = None  # it wants the streams of all models

    def __init__(self, address: str, access: Access, secret: bytes = b"") -> None:
        self.bridges: dict[str, Peer] = {}
        self._received: list[Message] = []
        self._arrived = asyncio.Event()
        self._unreadable: str | None = None
        self.connection = bus.follow(address, self, access, stream_key=canonical_hash(secret).stream_key)

    @property
    def problem(self) -> str | None:
        """Why messages may be missing just now, if they may be."""
        return self._unreadable or self.connection.waiting_for()

    async def take(self) -> list[Message]:
        """What has arrived since the last call. It waits only a moment for something."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):  # in Python 3.11, wait_for can swallow a cancellation
                await self._arrived.wait()
        self._arrived.clear()
        received, self._received = self._received, []
        return received

    def receive(self, peer: Peer, payload: bytes) -> None:
        try:
            messages = codec.decode(payload)
            self._received += messages
            self.bridges |= {each.worker: peer for each in messages if isinstance(each, Heartbeat)}
            self._unreadable = None
        except codec.UnreadableError as error:
            self._unreadable = f"{peer.name}: {error}"
        self._arrived.set()

    def gone(self, peer: Peer) -> None:
        pass


@asynccontextmanager
async def listen(address: str, access: Access, secret: bytes) -> AsyncIterator[BusListener]:
    """A bus that does not answer at the start is a KvbusError. Later it is only a `problem`.

    Where strangers can publish, only what is signed with the hash `secret` gets through, if there is one.
    """
    listener = BusListener(address, access, secret)
    try:
        await wait_until(lambda: not listener.problem, _CONNECT_TIMEOUT)
        if listener.problem:
            raise KvbusError(listener.problem)
        yield listener
    finally:
        await listener.connection.close()
