"""Serves one rank's cache to bridges, from a thread of its own. No method here makes the engine wait."""

import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import zmq

from . import protocol
from .errors import report_off
from .listening import Listener
from .subscription import Subscription

MOST_READERS = 32
_PAUSE = 0.001  # seconds between the steps of a snapshot, in which the engine's threads have the GIL
_MOST_REQUESTS = 64  # that are handled in one turn


def listing(ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The answer to a GET of `protocol.LISTING_PATH`, from each rank's `TapServer.describe` or `describe_off`."""
    return {"protocol": protocol.VERSION, "ranks": list(ranks)}


def describe_off(rank: int, reason: str) -> dict[str, Any]:
    return {"rank": rank, "off": reason}


class TapServer:
    """Gives each reader a snapshot, and then every batch that is published after that snapshot was taken.

    Calls to `publish` and `serve_snapshots` must not overlap, so make them from one thread or under one lock.

    Args:
        rank: The data-parallel rank.
        on_request: Called on the server's thread when a reader starts to wait for `serve_snapshots`. An engine that
            does nothing while it is idle needs this.

    Attributes:
        off: Why the server has stopped, or None.

    Raises:
        TapError: It cannot listen.
    """

    def __init__(self, rank: int, on_request: Callable[[], None] = lambda: None) -> None:
        self.off: str | None = None
        self._rank = rank
        self._on_request = on_request
        self._identity = secrets.token_hex(8)  # another engine's tap may come to have the same port
        self._listener = Listener(rank)
        self._readers: dict[bytes, Subscription] = {}  # replaced and never changed, as two threads read it
        self._without_snapshot: deque[Subscription] = deque(maxlen=2 * MOST_READERS)
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="kvbus-tap", daemon=True)
        self._thread.start()

    @property
    def has_readers(self) -> bool:
        """If not, there is no need to make payloads for `publish`."""
        return bool(self._readers)

    def describe(self) -> dict[str, Any]:
        """This rank's entry in the `listing`. Add `host` if the rank is not on the HTTP server's machine."""
        if self.off:
            return describe_off(self._rank, self.off)
        return {
            "rank": self._rank,
            "identity": self._identity,
            "port": self._listener.port,
            "encrypted": self._listener.is_encrypted,
        }

    def publish(self, payload: bytes) -> None:
        """Send one batch of events. The plugin's `Engine.decode` is given this payload."""
        if readers := self._readers:
            for reader in readers.values():
                reader.add(payload)
            self._wake()

    def serve_snapshots(self, take: Callable[[], Iterator[bytes | None]]) -> None:
        """Call `take` for each reader that waits for a snapshot. Usually there is none, and this costs nothing.

        `take` must capture the cache as of the last `publish`, and return quickly. Its iterator then runs on the
        server's thread, and gives payloads like those of `publish`, at least one, which fill an empty ledger. Each
        step should take about a millisecond at most, so yield None if there is no payload by then.
        """
        while self._without_snapshot:
            reader = self._without_snapshot.popleft()
            if not reader.is_over:
                reader.begin(take())
                self._wake()

    def drop_readers(self) -> None:
        """Make every reader start again with a new snapshot, after a change that events cannot express."""
        for reader in self._readers.values():
            reader.is_over = True
        self._wake()

    def stop(self, reason: str) -> None:
        """Close the socket for good. Bridges then ask for the listing, which gives them the reason."""
        self.off = self.off or reason
        self._wake()

    def _wake(self) -> None:
        with suppress(OSError):  # it is about to wake anyway, or has stopped
            self._waker.send(b"\0")

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._listener.socket, self._listener.admissions, self._woken.fileno()):
            poller.register(source, zmq.POLLIN)
        try:
            while not self.off:
                self._turn(poller)
        except Exception as error:
            self.off = self.off or report_off(error)
        finally:
            self._readers = {}
            self._without_snapshot.clear()
            self._listener.close()
            self._woken.close()

    def _turn(self, poller: zmq.Poller) -> None:
        has_work = any(reader.has_work for reader in self._readers.values())
        if has_work:
            time.sleep(_PAUSE)
        ready = dict(poller.poll(0 if has_work else int(1000 * protocol.HEARTBEAT / 2)))
        if self._woken.fileno() in ready:
            self._woken.recv(1 << 16)
        if self._listener.admissions in ready:
            self._listener.admit()
        if self._listener.socket in ready:
            with suppress(zmq.Again):
                for _ in range(_MOST_REQUESTS):
                    address, *request = self._listener.socket.recv_multipart(zmq.NOBLOCK)
                    self._handle(address, request)
        for address, reader in self._readers.items():
            self._serve(address, reader)

    def _handle(self, address: bytes, request: list[bytes]) -> None:
        kind, argument = request if len(request) == 2 else (b"", b"")
        reader = self._readers.get(address)
        is_for_this_tap = argument == self._identity.encode()
        may_subscribe = is_for_this_tap and not reader and len(self._readers) < MOST_READERS
        if kind == protocol.ACKNOWLEDGE and reader:
            reader.acknowledge(int.from_bytes(argument, "big"), time.monotonic())
        elif kind == protocol.HELLO and is_for_this_tap:
            if reader:
                self._serve(address, reader)
            self._send(address, [protocol.HELLO, bytes(8), b""])
        elif kind == protocol.SUBSCRIBE and may_subscribe:
            reader = Subscription(time.monotonic())
            self._readers = self._readers | {address: reader}
            self._without_snapshot.append(reader)
            self._on_request()
        else:
            self._drop(address)

    def _serve(self, address: bytes, reader: Subscription) -> None:
        if reader.is_over or not all(self._send(address, each) for each in reader.messages(time.monotonic())):
            self._drop(address)

    def _drop(self, address: bytes) -> None:
        if reader := self._readers.get(address):
            reader.is_over = True
            self._readers = {other: each for other, each in self._readers.items() if other != address}
        self._send(address, [protocol.DROPPED, bytes(8), b""])

    def _send(self, address: bytes, frames: list[bytes]) -> bool:
        try:
            self._listener.socket.send_multipart([address, *frames], zmq.NOBLOCK)
        except zmq.ZMQError:  # the connection has closed, or is full
            return False
        return True
