"""One client's connection: reads its requests with httptools, and has the app answer them in turn."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeAlias, cast
from urllib.parse import unquote, urlsplit

import httptools
from multidict import CIMultiDict

from kvbus.http.errors import RequestError, UnreadableRequest
from kvbus.http.server import heads
from kvbus.http.server.body_budget import BodyBudget
from kvbus.http.server.messages import Request

_IDLE_SECONDS = 3600.0  # longer than a load balancer keeps its side, so that it is the one to close
_LINGER_SECONDS = 10.0  # for the client to finish sending a body that has been refused
_FIRST_PROBE_PAUSE = 0.005  # seconds; each later one is four times as long


Answer: TypeAlias = Callable[[], Coroutine[Any, Any, None] | None]
"""Responds to a request once its body is whole, or once it has a `refusal`.

If it has to wait for anything, it returns a coroutine, which is cancelled if the client leaves.
"""


class Application(Protocol):
    """What a port serves."""

    bodies: BodyBudget
    closing: bool  # whether the port is about to close, so that clients should not reuse their connections

    def admit(self, request: Request) -> Answer:
        """Judge a request by its headers, and set its `body_limit` or its `refusal`."""


class _Admitted(NamedTuple):
    request: Request
    answer: Answer


class ClientConnection(asyncio.Protocol):
    """Its owner calls `tick` regularly. A client that stops sending or reading is cut off after `patience`."""

    def __init__(
        self, app: Application, patience: float, on_change: Callable[["ClientConnection", bool], None]
    ) -> None:
        """`on_change` is told when the connection opens and when it has closed."""
        self._app, self._patience, self._on_change = app, patience, on_change
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target, self._headers = b"", CIMultiDict[str]()
        self._head_bytes = self._unparsed_bytes = 0
        self._within_request = self._within_body = False
        self._arriving: _Admitted | None = (
            None  # the request whose body is being read, unless that is refused
        )
        self._ready: deque[_Admitted] = deque()
        self._serving: tuple[Request, asyncio.Task[None]] | None = None
        self._blocked = self._lingering = self._owes_continue = False
        self._waited, self._unsent = 0.0, 0

    def close_when_idle(self) -> None:
        if self._serving:
            self._serving[0].keep_alive = False
        elif not self._within_request:
            self._close()

    def abort(self) -> None:
        # A reset also frees what the kernel holds for a client that does not read.
        with suppress(OSError, AttributeError):
            linger = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self._transport.abort()

    def tick(self, seconds: float) -> None:
        unsent = self._transport.get_write_buffer_size()
        waits_for_client = unsent or not self._serving
        self._waited = self._waited + seconds if waits_for_client and unsent >= self._unsent else 0.0
        self._unsent = unsent
        if self._lingering and not unsent:
            limit = min(_LINGER_SECONDS, self._patience)
        else:
            limit = self._patience if unsent or self._within_request else _IDLE_SECONDS
        if self._waited > limit:
            self.abort()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_change(self, True)

    def data_received(self, data: bytes) -> None:
        if not self._parser:
            return
        self._unparsed_bytes += len(data)
        try:
            while data:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            if self._unparsed_bytes > heads.LARGEST_HEAD:  # the parser keeps a header until it ends
                raise heads.too_large(self._target)
        except (httptools.HttpParserError, RequestError) as error:
            self._refuse_broken_http(heads.refusal_for(error, data))
        self._serve_next()

    def eof_received(self) -> bool:
        """Return whether to stay open. A client that awaits its answer may have closed only its sending side."""
        if not self._serving or self._serving[0].status or self._transport.get_extra_info("sslcontext"):
            return False
        self._serving[0].keep_alive = self._within_request = False
        self._probe_client(self._serving[0], _FIRST_PROBE_PAUSE)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None
        for call in filter(None, (self._arriving, *self._ready)):
            call.request.drop_body()
        self._arriving = None
        self._ready.clear()
        if self._serving:
            if source := self._serving[0].source:
                source.pause()  # until the task sees that it is cancelled, nothing may be written
            self._serving[1].cancel()
        self._on_change(self, False)

    def pause_writing(self) -> None:
        self._blocked = True
        if self._serving and (source := self._serving[0].source):
            source.pause()

    def resume_writing(self) -> None:
        self._blocked, self._waited = False, 0.0
        if self._serving and (source := self._serving[0].source):
            source.resume()
        self._serve_next()

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._target, self._headers, self._head_bytes = b"", CIMultiDict(), 0
        self._within_request, self._waited = True, 0.0

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._within_body:  # later ones are trailers
            self._head_bytes += len(name) + len(value)
            self._headers.add(name.decode("latin-1"), value.decode("latin-1").rstrip(" \t"))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if self._head_bytes + len(self._target) > heads.LARGEST_HEAD:
            raise heads.too_large(self._target)
        if not parser or parser.should_upgrade():
            return
        self._within_body, self._unparsed_bytes, self._waited = True, 0, 0.0
        path, mark, query = self._target.decode("latin-1").partition("?")
        path = unquote(path if path.startswith("/") else urlsplit(path).path)
        method, version = parser.get_method().decode(), parser.get_http_version()
        heads.check(version, headers)
        request = Request(
            self._transport, method, path, mark + query, version, headers, parser.should_keep_alive()
        )
        self._arriving = call = _Admitted(request, self._app.admit(request))
        self._owes_continue = "Expect" in headers and version == "1.1"
        if request.refusal:
            self._refuse_body(call, request.refusal)

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if call := self._arriving:
            self._waited = 0.0
            try:
                self._app.bodies.append(call.request, data, call.request.body_limit)
            except RequestError as error:
                self._refuse_body(call, error)

    def on_message_complete(self) -> None:
        self._within_request = self._within_body = False
        self._unparsed_bytes = 0
        if self._arriving:
            self._ready.append(self._arriving)
            self._arriving = None

    def _probe_client(self, request: Request, pause: float) -> None:
        """Only a write shows whether a client has left: its host answers with a reset, and the next write fails."""
        if not self._transport.is_closing() and request.send_a_byte_early():
            asyncio.get_running_loop().call_later(pause, self._probe_client, request, 4 * pause)

    def _restart_without_upgrade(self) -> bytes:
        """Some clients offer HTTP/2 with every request, which stops the parser. Return a head for a new one."""
        assert self._parser
        if (method := self._parser.get_method().decode()) == "CONNECT":
            raise UnreadableRequest("the router is not a forward proxy; give it as the client's base URL")
        start = f"{method} {self._target.decode('latin-1')} HTTP/{self._parser.get_http_version()}"
        kept = [f"{name}: {value}" for name, value in self._headers.items() if name.lower() != "upgrade"]
        self._parser = httptools.HttpRequestParser(self)
        return "\r\n".join([start, *kept, "\r\n"]).encode("latin-1")

    def _refuse_body(self, call: _Admitted, error: RequestError) -> None:
        """Answer now, without waiting for the body. Whatever arrives of it is discarded."""
        request = call.request
        request.refusal = error
        self._arriving = None
        request.drop_body()
        if "Transfer-Encoding" in request.headers or request.headers.get("Content-Length", "0") != "0":
            request.keep_alive = False
        self._ready.append(call)

    def _refuse_broken_http(self, error: RequestError) -> None:
        self._parser, self._within_request = None, True
        unread = Request(self._transport, "", "", "", "1.1", CIMultiDict(), keep_alive=False)
        call = self._arriving or _Admitted(unread, self._app.admit(unread))
        call.request.keep_alive = False
        self._refuse_body(call, error)

    def _close(self) -> None:
        """Close once all that has been written is sent."""
        transport = self._transport
        if transport.is_closing():
            return
        if transport.get_extra_info("sslcontext") and not transport.get_write_buffer_size():
            # TLS waits for the client to close too, which an idle one never does. An end of input stops that.
            # It could also drop bytes that TLS has not yet handed to the socket, so there must be none.
            with suppress(OSError, AttributeError):
                own = transport.get_extra_info("socket")
                with socket.fromfd(own.fileno(), own.family, own.type) as duplicate:
                    duplicate.shutdown(socket.SHUT_RD)
        transport.close()

    def _serve_next(self) -> None:
        if self._lingering or self._transport.is_closing():
            return
        if not self._ready:
            # This waits for the end of the earlier response, which it would otherwise break into.
            if self._owes_continue and self._arriving and not self._serving:
                self._owes_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return
        if not (self._serving or self._blocked):
            request, answer = self._ready.popleft()
            if rest := answer():
                task = asyncio.get_running_loop().create_task(rest)
                self._serving = request, task
                task.add_done_callback(self._on_served)
            elif not self._finish(request):
                return
            elif self._ready or self._arriving:  # other clients get their turn first
                asyncio.get_running_loop().call_soon(self._serve_next)
        # A client may send requests without waiting for answers. They stay in the socket until their turn.
        (self._transport.pause_reading if self._ready else self._transport.resume_reading)()

    def _on_served(self, task: asyncio.Task[None]) -> None:
        assert self._serving
        request, self._serving = self._serving[0], None
        if self._finish(request):
            self._serve_next()

    def _finish(self, request: Request) -> bool:
        """Tidy up after a response, and return whether the connection can serve another request."""
        self._waited = 0.0
        request.drop_body()
        request.source = None
        if self._transport.is_closing():
            return False
        if request.keep_alive:
            return True
        if request.needs_reset:
            self.abort()
        elif not self._within_request:
            self._close()
        else:
            # Closing with unread bytes would reset the connection, and the client might lose the answer.
            self._parser, self._lingering = None, True
            self._transport.resume_reading()
            if self._transport.can_write_eof():
                self._transport.write_eof()
        return False
