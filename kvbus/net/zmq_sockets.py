"""ZMQ sockets on an asyncio loop, without zmq.asyncio, which costs six times as much for each message."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any, TypeAlias
from uuid import uuid4

import zmq
from zmq.utils.monitor import parse_monitor_message

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

LARGEST_MESSAGE = 128 << 20
_RECONNECT_DELAY = 0.1  # seconds; a random factor of 1 to 3 keeps many sockets from reconnecting at once
_TURN = 0.002  # seconds for which one socket is read before the others get a turn

_NOBLOCK = int(zmq.NOBLOCK)
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def open_socket(kind: int, address: str, context: "Context | None" = None, **options: Any) -> Socket:
    """A socket that never holds up an exit, and that notices a peer that has vanished. Not yet attached."""
    context = context or zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, 1 << 16)  # the default of 1,023 is enough for only a few hundred workers
    socket = context.socket(kind)
    defaults = {
        "linger": 0,
        "ipv6": int("[" in address),
        "maxmsgsize": LARGEST_MESSAGE,
        "tcp_keepalive": 1,
        "tcp_keepalive_idle": 2,
        "tcp_keepalive_intvl": 1,
        "tcp_keepalive_cnt": 3,
    }
    for name, value in (defaults | options).items():
        setattr(socket, name, value)
    return socket


def attach(socket: Socket, address: str, *, bind: bool) -> None:
    """Bind or connect. Raises OSError."""
    try:
        if bind:
            socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
        else:
            socket.connect(address)
    except zmq.ZMQError as error:
        raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None


class Reader:
    """Owns a socket, and calls `handle` with the frames of each message, on the running event loop.

    `before_reading` is called at the start of each turn. `Subscriber` uses it to learn of a broken
    connection before it delivers any more messages.
    """

    def __init__(
        self,
        socket: Socket,
        handle: Callable[[list[bytes]], None],
        before_reading: Callable[[], None] | None = None,
    ) -> None:
        self.socket = socket
        self._handle, self._before_reading = handle, before_reading
        self._loop = asyncio.get_running_loop()
        self._fd, self._open = socket.fileno(), True
        self._busy_since: float | None = None
        self._next_turn: asyncio.Handle | None = None
        self._loop.add_reader(self._fd, self.drain)
        self._drain_soon()

    @property
    def backlog(self) -> float:
        """For how many seconds there have been more messages than could be read."""
        return 0.0 if self._busy_since is None else monotonic() - self._busy_since

    def drain(self) -> None:
        """Handle the waiting messages for one turn, and schedule another turn if some are left."""
        if self._next_turn:
            self._next_turn.cancel()
            self._next_turn = None
        if self._before_reading and self._open:
            self._before_reading()
        started, handle = monotonic(), self._handle
        # ZMQ's descriptor is edge-triggered: it will not signal again until the socket has been emptied.
        try:
            for frames in self._messages():
                handle(frames)
                if monotonic() - started > _TURN:
                    self._busy_since = self._busy_since or started
                    self._drain_soon()
                    return
            self._busy_since = None
        except Exception:
            self._drain_soon()
            raise

    def _drain_soon(self) -> None:
        self._next_turn = self._next_turn or self._loop.call_soon(self.drain)

    def _messages(self) -> Iterator[list[bytes]]:
        receive = self.socket.recv
        with suppress(zmq.Again):
            while self._open:
                frame = receive(_NOBLOCK, False)
                frames = [frame.bytes]
                while frame.more:  # several times cheaper than asking the socket
                    frame = receive(_NOBLOCK, False)
                    frames.append(frame.bytes)
                yield frames

    def discard(self) -> None:
        for _ in self._messages():
            pass

    def send(self, frames: list[bytes]) -> None:
        """Send, or drop if the queue is full. Every protocol here survives a lost message."""
        with suppress(zmq.Again):
            self.socket.send_multipart(frames, _NOBLOCK)
        self._drain_soon()  # sending can swallow the signal of an arrival

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._fd)
            self.socket.close()


class Subscriber:
    """A SUB socket that calls `on_connection` when its connection is made or broken.

    No message from before a break is delivered after it. Making one raises OSError if the address cannot
    be used.
    """

    def __init__(
        self,
        address: str,
        topics: list[bytes],
        *,
        on_message: Callable[[list[bytes]], None],
        on_connection: Callable[[bool], None],
        bind: bool = False,
        **options: Any,
    ) -> None:
        self._address, self._topics, self._bind, self._options = address, topics, bind, options
        self._on_message, self._on_connection = on_message, on_connection
        self.refused = False  # whether the other end answered and then broke off the handshake
        self._peers = 0  # when bound, how many peers have finished a handshake
        self._reopening: asyncio.TimerHandle | None = None
        self._open()

    def _open(self) -> None:
        socket = open_socket(zmq.SUB, self._address, **self._options)
        for topic in self._topics:
            socket.subscribe(topic)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        self._monitor = Reader(
            socket.get_monitor_socket(events, f"inproc://{uuid4().hex}"), self._on_monitor_event
        )
        self._reader = Reader(socket, self._on_message, before_reading=self._monitor.drain)
        try:
            attach(socket, self._address, bind=self._bind)
        except OSError:
            self.close()
            raise

    def _on_monitor_event(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        if event & _HANDSHAKE_FAILED:
            self.refused = True
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.refused = False
            self._peers += self._bind
            self._on_connection(True)
        elif self._bind and self.refused:  # the end of a stray connection, such as a health probe
            self.refused = False
        else:
            self._peers = max(self._peers - 1, 0)
            self.start_over()

    @property
    def backlog(self) -> float:
        return 0.0 if self._reader.socket.closed else self._reader.backlog

    def start_over(self) -> None:
        """Drop all that is queued, as at a break in the connection."""
        if self._bind:
            self._reader.discard()
            self._on_connection(False)
            if self._peers:
                self._on_connection(True)
        else:  # a new socket, as libzmq does not reconnect after an oversize message
            self.close()
            delay = _RECONNECT_DELAY * random.uniform(1, 3) * (4 if self.refused else 1)
            self._reopening = asyncio.get_running_loop().call_later(delay, self._open)
            self._on_connection(False)

    def close(self) -> None:
        if self._reopening:
            self._reopening.cancel()
        if not self._reader.socket.closed:
            self._reader.socket.disable_monitor()
        self._monitor.close()
        self._reader.close()
