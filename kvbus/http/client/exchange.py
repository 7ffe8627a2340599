"""One request and its response, on a connection to a server."""

import asyncio
import fcntl
import termios
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self, TypeAlias

import httptools
from multidict import CIMultiDict

from kvbus.http.client.pump import Pump
from kvbus.http.client.watchdog import Watchdog

Payload: TypeAlias = Sequence[bytes | bytearray | memoryview]
"""A body in pieces, so that changing one field of a large body does not copy the rest."""

Fault: TypeAlias = Literal["unreachable", "stalled", "broke"]

_CAUSES = {"unreachable": "no connection", "stalled": "it is silent", "broke": "it hung up"}

_UPLOAD_STEP = 1 << 20  # bytes in one turn of the event loop
_MOST_UNREAD = 256 << 10  # bytes of a body that are taken in before anyone asks for them
_LARGEST_HEAD = 256 << 10
_NOTE_STEP = 4 << 10  # bytes of a relayed body that are gathered for each call of `note`


class NoResponse(Exception):
    """No whole response came. If the fault is "unreachable", the server certainly does not have the request.

    Attributes:
        advice: The cause and a remedy, where the fault is likely to be in the user's settings.
        cause: A few words on what happened.
    """

    def __init__(self, fault: Fault, advice: str = "", cause: str = "") -> None:
        self.fault = fault
        self.advice = advice
        self.cause = cause or _CAUSES[fault]


class AlreadyClosed(NoResponse):
    """The server closed the connection before the request reached it."""


class Exchange(asyncio.Protocol):
    """Sends a request, and is the connection's protocol until the response ends.

    Use it in a `with` block. Leaving that early closes the connection, which makes the server abort the request.

    Attributes:
        status: The response's status, once `read_head` has returned. So also `headers` and `is_chunked`.
        was_heard: Is set whenever some of the body comes, for whoever clears it.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        request: Payload,
        timeout: float | None,
        pump: Pump,
        reuse: Callable[[], None],
        on_end: Callable[["Exchange"], None],
    ) -> None:
        """`timeout` is the longest silence, in seconds. `reuse` is called if the connection can serve again."""
        self.status, self.headers, self.is_chunked = 0, CIMultiDict[str](), False
        self._transport: asyncio.Transport | None = transport  # None once the exchange is over
        self._pump, self._reuse, self._loop = pump, reuse, asyncio.get_running_loop()
        self._on_end = on_end
        self.was_heard = False
        self._head: bytes | None = None  # what has come of the head, from its first byte on
        self._body = bytearray()  # what has come of the body, and has not been handed on
        self._framed = bytearray()  # the same with its chunks' framing, until it is relayed
        self.on_body = self._body.extend  # the parser calls this with no Python frame
        self._parser = httptools.HttpResponseParser(self)
        self._write_framed: Callable[[bytes], None] | None = None
        self._write: Callable[[bytes], None] | None = None
        self._note: Callable[[bytes], bool] | None = None
        self._hand_on_at = _MOST_UNREAD  # `_on_body_grown` is called once `_body` is longer than this
        self._reader: Literal["loop", "pump"] | None = "loop"
        self._descriptor = -1  # of the socket, if the pump may read it
        self._complete = self._keep_alive = self._ends_at_close = self._paused = self._blocked = False
        self._failure: NoResponse | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._watchdog = Watchdog(timeout, self._on_silence)
        self._watchdog.start()
        transport.set_protocol(self)
        self._unsent: Iterator[memoryview] | None = None
        if sum(map(len, request)) <= _UPLOAD_STEP:
            transport.writelines(request)
        else:
            self._unsent = _in_steps(request)
            self._upload()

    @property
    def unread(self) -> bytearray:
        """What has come of the body, and has not been relayed."""
        return self._body

    @property
    def is_complete(self) -> bool:
        """Whether the whole response has come."""
        return self._complete

    @property
    def is_paused(self) -> bool:
        return self._transport is not None and self._reader is None

    def abort(self, failure: NoResponse) -> None:
        """Close the connection, and raise this to whoever waits for the response."""
        self._end(failure)

    async def read_head(self) -> None:
        while not self.status:
            await self._next_change()

    async def read(self, limit: int) -> bytearray | None:
        """The whole body, or None if it is over `limit` bytes. In that case it can still be relayed."""
        self._hand_on_at = limit
        self._choose_reader()
        while not self._complete and len(self._body) <= limit:
            await self._next_change()
        return self._body if len(self._body) <= limit else None

    async def relay(
        self, write: Callable[[bytes], None], note: Callable[[bytes], bool], *, framed: bool
    ) -> None:
        """Give `write` the body as it is read, and return when it has ended.

        With `framed`, a chunked body is written just as it came, up to the end of its last chunk. `note` gets the
        body without framing: at once for as long as it returns True, and after that in larger parts.
        """
        self._note, self._hand_on_at = note, 0
        if framed:
            self._write_framed = write
            write(bytes(self._framed))
        else:
            self._write = write
        self._framed.clear()
        self._pump.streams += 1
        try:
            self._on_body_grown()
            while not self._complete:
                await self._next_change()
            self._on_body_grown()
        except asyncio.CancelledError:
            if framed and self._body:  # it has been written already, and may be the response's last event
                note(bytes(self._body))
            raise
        finally:
            self._pump.streams -= 1

    def pause(self) -> None:
        """Stop reading, so that TCP slows the server down. Its silence does not count meanwhile."""
        self._paused = True
        self._choose_reader()

    def resume(self) -> None:
        self._paused = False
        self._choose_reader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write_framed = self._write = self._note = None
        if self._transport:
            self._end(NoResponse("broke"))

    # The event loop or the pump calls these.

    def data_received(self, data: bytes) -> None:
        self._watchdog.quiet_steps = 0
        try:
            if not self.status:
                data = self._feed_head(data)
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._complete = False  # even if it was, what follows the response must not reach a client
            self._end(NoResponse("broke", "its answer is not HTTP; check the URL"))
            return
        if data:
            self.was_heard = True
        if self._write_framed:
            self._write_framed(data)
        elif self.is_chunked and not self._write:
            self._framed += data
        if len(self._body) > self._hand_on_at:
            self._on_body_grown()
        if self._complete:
            self._end(None)

    def eof_received(self) -> None:
        if self._ends_at_close:
            self._complete = True
            self._end(None)
        elif self._transport:
            never_arrived = self._head is None and _has_unacknowledged_bytes(self._transport)
            self._end((AlreadyClosed if never_arrived else NoResponse)("broke"))

    def connection_lost(self, exc: Exception | None) -> None:
        # A broken pipe is the reply to bytes that came after the server had closed its end. A reset is not
        # proof of that: the server may have read the request first.
        never_arrived = self._head is None and isinstance(exc, BrokenPipeError)
        self._end((AlreadyClosed if never_arrived else NoResponse)("broke"))

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._loop.call_soon(self._upload)

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("there are bytes after the response")
        self.headers.clear()  # those of an interim response, such as 100 Continue

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # later ones are trailers
            self.headers.add(name.decode("latin-1"), value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()
            if status not in (204, 304):
                self.is_chunked = (
                    self.headers.get("Transfer-Encoding", "").strip().lower().endswith("chunked")
                )
                self._ends_at_close = not self.is_chunked and "Content-Length" not in self.headers
            self._wake()

    def on_message_complete(self) -> None:
        self._complete = self.status != 0

    def _feed_head(self, data: bytes) -> bytes:
        """Give the parser the response's head apart from its body, and return what there is of the body."""
        data = (self._head or b"") + data
        while not self.status and (end := data.find(b"\r\n\r\n")) >= 0:
            self._parser.feed_data(data[: end + 4])
            data = data[end + 4 :]
        self._head = b"" if self.status else data
        if len(self._head) > _LARGEST_HEAD or not b"HTTP/".startswith(self._head[:5]):
            raise httptools.HttpParserError
        return data if self.status else b""

    def _on_body_grown(self) -> None:
        if not self._note:
            self._wake()
        elif self._body:
            part = bytes(self._body)
            self._body.clear()
            if self._write:
                self._write(part)
            is_urgent = self._note(part)
            self._hand_on_at = 0 if is_urgent or self._write else _NOTE_STEP
            # The first token never waits for a round of the pump. TLS can only be read by its transport.
            if self._descriptor < 0 and self._transport and not self._complete and self._pump.is_worthwhile:
                self._descriptor = _plain_descriptor(self._transport)
        self._choose_reader()

    def _choose_reader(self) -> None:
        is_held = self._paused or len(self._body) > self._hand_on_at
        self._set_reader(None if is_held else "loop" if self._descriptor < 0 else "pump")

    def _set_reader(self, reader: Literal["loop", "pump"] | None) -> None:
        before, transport = self._reader, self._transport
        if reader == before or not transport:
            return
        self._reader = reader
        if before == "loop":
            transport.pause_reading()
        elif before == "pump":
            self._pump.remove(self._descriptor)
        else:
            self._watchdog.start()
        if reader == "loop":
            transport.resume_reading()
        elif reader == "pump":
            self._pump.add(self._descriptor, self)
        else:
            self._watchdog.stop()

    def _upload(self) -> None:
        if self._transport and self._unsent and not self._blocked:
            self._watchdog.quiet_steps = 0
            if (step := next(self._unsent, None)) is None:
                self._unsent = None
            else:
                self._transport.write(step)
                self._loop.call_soon(self._upload)

    def _on_silence(self) -> None:
        self._end(NoResponse("stalled"))

    def _end(self, failure: NoResponse | None) -> None:
        if not (transport := self._transport):
            return
        is_reusable = (
            not failure and self._keep_alive and not self._unsent and not transport.get_write_buffer_size()
        )
        self._set_reader("loop" if is_reusable else None)
        self._watchdog.stop()
        self._transport, self._unsent, self._failure = None, None, failure
        del self._parser, self._watchdog  # both refer back to this object
        self._on_end(self)
        if is_reusable:
            self._reuse()
        else:
            transport.set_protocol(asyncio.Protocol())
            transport.abort()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _next_change(self) -> None:
        if self._failure:
            raise type(self._failure)(self._failure.fault, self._failure.advice)
        self._waiter = self._loop.create_future()
        await self._waiter


def _in_steps(payload: Payload) -> Iterator[memoryview]:
    for piece in payload:
        for start in range(0, len(piece), _UPLOAD_STEP):
            yield memoryview(piece)[start : start + _UPLOAD_STEP]


def _plain_descriptor(transport: asyncio.Transport) -> int:
    """The descriptor of the transport's socket, or -1 if it has TLS or none."""
    has_socket = not transport.is_closing() and not transport.get_extra_info("sslcontext")
    return int(transport.get_extra_info("socket").fileno()) if has_socket else -1


def _has_unacknowledged_bytes(transport: asyncio.Transport) -> bool:
    """A peer that closes its end acknowledges all that it has received, so any other byte came too late."""
    try:
        descriptor = transport.get_extra_info("socket").fileno()
        return transport.get_write_buffer_size() > 0 or any(
            fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
        )
    except (OSError, ValueError, AttributeError):  # only Linux can tell
        return False
