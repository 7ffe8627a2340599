"""A client's request, and the two kinds of response: whole, and streamed."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from typing import Any, Protocol

import msgspec
from multidict import CIMultiDict

from kvbus.http.errors import RequestError

_START = b"HTTP/1.1 "


@dataclass(slots=True)
class Response:
    status: int
    body: bytes | bytearray = b""
    headers: CIMultiDict[str] = field(default_factory=CIMultiDict)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(value), CIMultiDict({"Content-Type": "application/json"}))


class Source(Protocol):
    """Where a streamed body comes from. It is paused while the client does not keep up."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class HeldRequest:
    """A request's headers, its body as a `BodyBudget` counts it, and the values of its route's parameters."""

    def __init__(self, headers: CIMultiDict[str]) -> None:
        self.headers = headers
        self.body: bytes | bytearray = b""
        self.parameters: dict[str, str] = {}
        self.held_bytes = 0  # as the budget counts them
        self.on_body_dropped: Callable[[HeldRequest], None] | None = None

    def drop_body(self) -> None:
        """Forget the body, so that a long response does not keep it in memory."""
        self.body = b""
        if self.on_body_dropped:
            self.on_body_dropped(self)
            self.on_body_dropped = None


class Request(HeldRequest):
    """One request, from the moment when its headers are in. It also writes the response.

    Attributes:
        path: The path, with percent-encoding undone. `query` is as it came, with its question mark.
        body: The body, once the handler runs.
        added_headers: Headers that the response gets, whichever kind it is.
        keep_alive: Whether the connection will serve another request after this one.
        status: The response's status once its headers have been sent, and 0 before that.
        body_limit: The most bytes that its body may have.
        refusal: Why it cannot be served, if its headers or its body have shown that already.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        method: str,
        path: str,
        query: str,
        version: str,
        headers: CIMultiDict[str],
        keep_alive: bool,
    ) -> None:
        super().__init__(headers)
        self.transport, self.method, self.path, self.query = transport, method, path, query
        self.version, self.keep_alive = version, keep_alive
        self.added_headers: dict[str, str] = {}
        self.body_limit = 0
        self.refusal: RequestError | None = None
        self.started, self.status = time.perf_counter(), 0
        self.source: Source | None = None
        self.needs_reset = False  # whether a clean close would make its response look whole
        self._chunked = self._ends_at_close = False
        self._sent_early = 0  # bytes of the response's head

    @property
    def peer(self) -> str:
        """The IP address that the connection comes from, or "" if it has closed."""
        address = self.transport.get_extra_info("peername")
        return str(address[0]) if address else ""

    def respond(self, response: Response) -> None:
        headers = response.headers
        if response.status != 204:
            headers["Content-Length"] = str(len(response.body))
        headers.setdefault("Date", _date(int(time.time())))
        head = self._head(response.status, headers)
        self.transport.writelines((head,) if self.method == "HEAD" else (head, response.body))

    def start_stream(self, status: int, headers: CIMultiDict[str], source: Source) -> bool:
        """Send the response's headers, and return whether its body will be chunked.

        Give the body to `write`. One that is in chunks already can go straight to `transport`.
        """
        self.source = source
        if "Content-Length" not in headers and status not in (204, 304):
            if self.version == "1.1":
                self._chunked, headers["Transfer-Encoding"] = True, "chunked"
            else:
                self.keep_alive = False  # HTTP/1.0 can only mark the end by closing
                self._ends_at_close = True
        self.transport.write(self._head(status, headers))
        return self._chunked

    def write(self, part: bytes) -> None:
        """Send a part of the body. An empty one ends it."""
        self.transport.write(b"%x\r\n%b\r\n" % (len(part), part) if self._chunked else part)

    def write_last(self, part: bytes) -> None:
        """Send the body's last part and its end, with one system call."""
        if part and self._chunked:
            self.transport.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(part), part))
        else:
            self.write(part)

    def cut_off(self) -> None:
        """Give the response no proper end, so that the client cannot take a part for the whole."""
        self.keep_alive = False
        self.needs_reset = self._ends_at_close

    def send_a_byte_early(self) -> bool:
        """Send one more of the bytes with which every response starts. Return whether there was one to send."""
        if self.status or self._sent_early == len(_START):
            return False
        self._sent_early += 1
        self.transport.write(_START[self._sent_early - 1 : self._sent_early])
        return True

    def _head(self, status: int, headers: CIMultiDict[str]) -> bytes:
        self.status = status
        headers.update(self.added_headers)
        if not self.keep_alive or self.version != "1.1":
            headers["Connection"] = "keep-alive" if self.keep_alive else "close"
        return response_head(status, headers.items())[self._sent_early :]


def response_head(status: int, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"HTTP/1.1 {status} {responses.get(status, '')}", *map(": ".join, headers), "\r\n"]
    return "\r\n".join(lines).encode("latin-1")


@lru_cache(1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
