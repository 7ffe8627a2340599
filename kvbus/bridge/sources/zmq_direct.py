"""Subscribes to an engine's ZMQ publisher over a plain socket.

libzmq receives in a thread of its own, and hands Python one frame at a time. For the small messages of a decoding
engine, that costs more than applying them. Here one system call fetches all the messages that have arrived.
"""

import asyncio
import random
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic
from typing import TypeAlias
from urllib.parse import urlsplit

from kvbus.bridge.sources import rounds
from kvbus.net import dns, spool, zmtp
from kvbus.net.turns import TURN, TurnTaker
from kvbus.net.zmq_sockets import KEEPALIVE, RECONNECT_DELAY
from kvbus.net.zmtp import Run

_READ_SIZE = 120 << 10  # glibc would map and unmap a larger buffer for each read
_LAST_READ = 4096  # bytes; after a shorter read, it is not worth asking whether more has come
_HANDSHAKE_TIMEOUT = 30.0  # seconds, as in libzmq
_LONGEST_DELAY = 2.0  # seconds between tries to connect, before a random factor of 1 to 2

_Target: TypeAlias = str | tuple[str, int | None]


class DirectSubscriber:
    """Keeps a connection to `address`, and calls `on_connection` when it is made or broken.

    `on_run` gets the messages of each read together. No message from before a break is delivered after it.
    While `paused` returns True, none is delivered. `after_round` is as for `rounds.watch`.
    """

    def __init__(
        self,
        address: str,
        topic: bytes,
        *,
        on_run: Callable[[Run], None],
        on_connection: Callable[[bool], None],
        paused: Callable[[], bool],
        after_round: Callable[[], None],
    ) -> None:
        self._address, self._topic = address, topic
        self._on_run, self._on_connection, self._paused = on_run, on_connection, paused
        self._after_round = after_round
        self._connection: _Connection | None = None
        self._is_back = asyncio.Event()
        self._connecting = asyncio.create_task(self._connect(at_once=True))

    @property
    def backlog(self) -> float:
        return self._connection.backlog if self._connection else 0.0

    def hurry(self) -> None:
        """The publisher has been seen, so try to connect without waiting any longer."""
        self._is_back.set()

    def start_over(self) -> None:
        """Drop all that is queued, as at a break in the connection."""
        self.close()
        self._connecting = asyncio.create_task(self._connect(at_once=False))
        self._on_connection(False)

    def close(self) -> None:
        self._connecting.cancel()
        if self._connection:
            self._connection.close()
            self._connection = None

    async def _connect(self, *, at_once: bool) -> None:
        self._is_back.clear()
        delay = RECONNECT_DELAY
        if not at_once:
            await asyncio.sleep(delay * random.uniform(1, 2))
        while not (subscribed := await _subscribe_anywhere(self._address, self._topic)):
            # Each try takes time from the event loop, and a whole fleet may be down.
            with suppress(TimeoutError):
                async with asyncio.timeout(delay * random.uniform(1, 2)):
                    await self._is_back.wait()
            self._is_back.clear()
            delay = min(2 * delay, _LONGEST_DELAY)
        link, subscription, early = subscribed
        self._connection = _Connection(
            link,
            subscription,
            early,
            self._on_run,
            paused=self._paused,
            after_round=self._after_round,
            on_break=self.start_over,
        )
        self._on_connection(True)


async def _subscribe_anywhere(
    address: str, topic: bytes
) -> tuple[socket.socket, zmtp.Subscription, Run] | None:
    """Try each place that the address may mean."""
    for family, target in await _targets_of(address):
        # The engine may be down, or the process out of descriptors. The worker's state tells the operator.
        with suppress(OSError, zmtp.ProtocolError):
            subscription = zmtp.Subscription(topic)
            link, early = await _subscribe(family, target, subscription)
            return link, subscription, early
    return None


async def _subscribe(
    family: socket.AddressFamily, target: _Target, subscription: zmtp.Subscription
) -> tuple[socket.socket, Run]:
    """Connect and shake hands. Return the socket, and any messages that came with the end of the handshake."""
    loop = asyncio.get_running_loop()
    link = socket.socket(family)
    try:
        link.setblocking(False)
        if family != socket.AF_UNIX:
            _notice_a_vanished_peer(link)
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT):
            await loop.sock_connect(link, target)
            await loop.sock_sendall(link, subscription.to_send)
            subscription.to_send = b""
            while not subscription.is_ready:
                if not (data := await loop.sock_recv(link, _LAST_READ)):
                    raise ConnectionResetError
                early = subscription.receive(data)
            await loop.sock_sendall(link, subscription.to_send)
            subscription.to_send = b""
    except BaseException:
        link.close()
        raise
    return link, early


async def _targets_of(address: str) -> list[tuple[socket.AddressFamily, _Target]]:
    if address.startswith("ipc://"):
        path = address.removeprefix("ipc://")
        return [
            (socket.AF_UNIX, f"\0{path[1:]}" if path.startswith("@") else path)
        ]  # "@" is an abstract socket
    host, port = dns.host_of(address), urlsplit(address).port
    ips = await dns.in_order_of_preference(host) if dns.is_name(host) else [host]
    return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, (ip, port)) for ip in ips or ()]


def _notice_a_vanished_peer(link: socket.socket) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if option := getattr(socket, f"TCP_KEEP{name.upper()}", None):
            link.setsockopt(socket.IPPROTO_TCP, option, value)


class _Connection(TurnTaker[Run]):
    """It is read in the bridge's rounds while it keeps up, and takes turns of its own while it is behind."""

    def __init__(
        self,
        link: socket.socket,
        subscription: zmtp.Subscription,
        early: Run,
        handle: Callable[[Run], None],
        *,
        paused: Callable[[], bool],
        after_round: Callable[[], None],
        on_break: Callable[[], None],
    ) -> None:
        super().__init__(handle, paused=paused)
        self._link, self._subscription, self._on_break = link, subscription, on_break
        self._after_round = after_round
        self._early = early
        self._may_have_more = True
        self._is_watched = False
        self._mean_size = 0
        self._drain_soon()

    def drain(self) -> None:
        self._may_have_more, self._mean_size = True, 0
        busy_since = self._busy_since
        try:
            super().drain()
        finally:
            if self._open and self._may_have_more and not self._next_turn:  # it is within a long message
                self._busy_since = busy_since
                self._drain_soon()
            self._set_watched(self._open and not self._next_turn)

    def close(self) -> None:
        self._open = False
        self._spool.clear()
        self._set_watched(False)
        self._link.close()

    def _read_in_round(self) -> int:
        self.drain()
        return self._mean_size

    def _set_watched(self, is_watched: bool) -> None:
        if is_watched == self._is_watched:
            return
        try:
            if is_watched:
                rounds.watch(self._link.fileno(), self._read_in_round, self._after_round)
            else:
                rounds.unwatch(self._link.fileno(), self._loop)
            self._is_watched = is_watched
        except OSError:  # no descriptor is free for the selector
            self._next_turn = self._loop.call_later(RECONNECT_DELAY, self.drain)

    def _is_readable(self) -> bool:
        return self._may_have_more

    def _size_of(self, item: Run) -> int:
        return sum(map(spool.size_of, item))

    def _received(self) -> Iterator[Run]:
        deadline = monotonic() + TURN
        while self._open and self._may_have_more and monotonic() < deadline:
            run, self._early = self._early or self._read(), []
            if run:
                yield run

    def _read(self) -> Run:
        run: Run = []
        subscription = self._subscription
        try:
            if not (data := self._link.recv(_READ_SIZE)):
                raise ConnectionResetError
            self._may_have_more = len(data) >= _LAST_READ
            if run := subscription.receive(data):
                self._mean_size = max(self._mean_size, len(data) // len(run))
            if subscription.to_send:
                subscription.to_send = subscription.to_send[self._link.send(subscription.to_send) :]
        except BlockingIOError:
            self._may_have_more = False
        except (OSError, zmtp.ProtocolError):
            self._on_break()
            return []
        return run
