"""ZMQ sockets on an asyncio loop, without zmq.asyncio, which costs six times as much for each message."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeAlias
from uuid import uuid4
from weakref import WeakSet

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvbus.net import descriptors, spool
from kvbus.net.turns import TurnTaker
from kvbus.net.zmtp import LARGEST_MESSAGE

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

KEEPALIVE = {"idle": 2, "intvl": 1, "cnt": 3}  # TCP's settings, so that a peer that has vanished is noticed
RECONNECT_DELAY = 0.1  # seconds; a random factor of 1 to 3 keeps many sockets from reconnecting at once
_CONTEXT_DESCRIPTORS = 8

_NOBLOCK = int(zmq.NOBLOCK)
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

_started_contexts: "WeakSet[Context]" = WeakSet()


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except zmq.ZMQError as error:
        raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None


def open_socket(kind: int, address: str, context: "Context | None" = None, **options: Any) -> Socket:
    """A socket that never holds up an exit, and that notices a peer that has vanished. Not yet attached.

    Raises:
        OSError: The process has run out of descriptors.
    """
    with _as_os_errors():
        context = context or zmq.Context.instance()
        if context not in _started_contexts:
            # A context starts its threads with its first socket, and aborts the process if it cannot.
            descriptors.require_free(_CONTEXT_DESCRIPTORS)
            context.set(
                zmq.MAX_SOCKETS, 1 << 16
            )  # the default of 1,023 is enough for only a few hundred workers
        socket = context.socket(kind)
    _started_contexts.add(context)
    defaults = {
        "linger": 0,
        "ipv6": int("[" in address),
        "maxmsgsize": LARGEST_MESSAGE,
        "tcp_keepalive": 1,
        **{f"tcp_keepalive_{name}": value for name, value in KEEPALIVE.items()},
    }
    for name, value in (defaults | options).items():
        setattr(socket, name, value)
    return socket


def attach(socket: Socket, address: str, *, bind: bool) -> None:
    """Bind or connect. Raises OSError."""
    with _as_os_errors():
        if bind:
            socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
        else:
            socket.connect(address)


def open_dealer(address: str, **options: Any) -> Socket:
    """A socket for requests to `address`. Raises OSError."""
    socket = open_socket(zmq.DEALER, address, **options)
    try:
        attach(socket, address, bind=False)
    except OSError:
        socket.close()
        raise
    return socket


class Reader(TurnTaker[list[bytes]]):
    """Owns a ZMQ socket, and handles its messages. The other arguments are those of a `TurnTaker`."""

    def __init__(
        self,
        socket: Socket,
        handle: Callable[[list[bytes]], None],
        before_reading: Callable[[], None] | None = None,
        *,
        paused: Callable[[], bool] | None = None,
        on_overflow: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(handle, before_reading, paused=paused, on_overflow=on_overflow)
        self.socket = socket
        self._fd = socket.fileno()
        self._loop.add_reader(self._fd, self.drain)
        self._drain_soon()

    def _size_of(self, item: list[bytes]) -> int:
        return spool.size_of(item)

    def _is_readable(self) -> bool:
        return bool(int(self.socket.events) & zmq.POLLIN)

    def _received(self) -> Iterator[list[bytes]]:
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
        self._spool.clear()
        for _ in self._received():
            pass

    def send(self, frames: list[bytes]) -> None:
        """Send, or drop if the queue is full. Every protocol here survives a lost message."""
        if not self._open:  # a late answer, at shutdown
            return
        with suppress(zmq.Again):
            self.socket.send_multipart(frames, _NOBLOCK)
        self._drain_soon()  # sending can swallow the signal of an arrival

    def close(self) -> None:
        if self._open:
            self._open = False
            self._spool.clear()
            self._loop.remove_reader(self._fd)
            self.socket.close()


class Subscriber:
    """A SUB socket that calls `on_connection` when its connection is made or broken.

    No message from before a break is delivered after it. Making one raises OSError if the address cannot
    be used. A lack of descriptors is no error: the socket is opened as soon as it can be. With the option
    `rcvhwm=0`, too large a backlog counts as a break. `paused` is as for a `Reader`. With a `kind` of DEALER and
    no topics, it can also `send`.

    Attributes:
        shortage: Why the socket cannot be opened just now, or "" if it is open.
    """

    def __init__(
        self,
        address: str,
        topics: list[bytes],
        *,
        on_message: Callable[[list[bytes]], None],
        on_connection: Callable[[bool], None],
        bind: bool = False,
        paused: Callable[[], bool] | None = None,
        kind: int = zmq.SUB,
        **options: Any,
    ) -> None:
        self._kind = kind
        self._address, self._topics, self._bind, self._options = address, topics, bind, options
        self._on_message, self._on_connection = on_message, on_connection
        self.refused = False  # whether the other end answered and then broke off the handshake
        self._peers = 0  # when bound, how many peers have finished a handshake
        self._paused, self.shortage = paused, ""
        self._reopening: asyncio.TimerHandle | None = None
        self._reader: Reader | None = None
        self._to_close = ExitStack()
        self._open(first=True)

    def _open(self, *, first: bool = False) -> None:
        try:
            self._open_sockets()
            self.shortage = ""
        except OSError as error:
            self.close()
            if first and not descriptors.is_shortage(error):
                raise
            self.shortage = error.strerror or "it cannot be opened"
            self._open_later()

    def _open_later(self) -> None:
        delay = RECONNECT_DELAY * random.uniform(1, 3) * (4 if self.refused or self.shortage else 1)
        self._reopening = asyncio.get_running_loop().call_later(delay, self._open)

    def _open_sockets(self) -> None:
        socket = self._to_close.enter_context(open_socket(self._kind, self._address, **self._options))
        for topic in self._topics:
            socket.subscribe(topic)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        with _as_os_errors():
            monitor = Reader(
                socket.get_monitor_socket(events, f"inproc://{uuid4().hex}"), self._on_monitor_event
            )
        self._reader = Reader(
            socket,
            self._on_message,
            before_reading=monitor.drain,
            paused=self._paused,
            on_overflow=self.start_over if self._options.get("rcvhwm") == 0 else None,
        )
        for close in (self._reader.close, monitor.close, socket.disable_monitor):
            self._to_close.callback(close)
        attach(socket, self._address, bind=self._bind)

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
        return self._reader.backlog if self._reader else 0.0

    def send(self, frames: list[bytes]) -> None:
        if self._reader:
            self._reader.send(frames)

    def start_over(self) -> None:
        """Drop all that is queued, as at a break in the connection."""
        if self._bind and self._reader:
            self._reader.discard()
            self._on_connection(False)
            if self._peers:
                self._on_connection(True)
        else:  # a new socket, as libzmq does not reconnect after an oversize message
            self.close()
            self._open_later()
            self._on_connection(False)

    def close(self) -> None:
        if self._reopening:
            self._reopening.cancel()
        self._reader = None
        self._to_close.close()
