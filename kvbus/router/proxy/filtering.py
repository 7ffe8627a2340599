"""Writes a response to its client through a `UsageFilter`."""

from collections.abc import Callable
from typing import Self

import httptools

from kvbus.http.server.messages import Request
from kvbus.upstream.usage_filter import UsageFilter

_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
_END_OF_EVENT_AND_CHUNK = b"\n\n\r\n"


class FilteredResponse:
    """Its two `write` methods stand in for those that `Exchange.relay` is otherwise given. Use it in `with`."""

    __slots__ = ("_body", "_filter", "_parser", "_request", "on_body")

    def __init__(self, request: Request, usage_filter: UsageFilter) -> None:
        self._request = request
        self._filter = usage_filter
        self._parser: httptools.HttpResponseParser | None = None
        self._body: list[bytes] = []
        self.on_body: Callable[[bytes], None] = self._body.append  # the parser calls this

    def write(self, part: bytes) -> None:
        if passed := self._filter.feed(part):
            self._request.write(passed)

    def write_framed(self, data: bytes) -> None:
        """Chunks go out as they came, which costs least, until one may need a change or ends inside an event."""
        if not self._parser:
            if not data or (data.endswith(_END_OF_EVENT_AND_CHUNK) and not self._filter.may_change(data)):
                self._request.transport.write(data)
                return
            self._parser = httptools.HttpResponseParser(self)
            self._parser.feed_data(_CHUNKED_HEAD)
        self._parser.feed_data(data)
        self.write(b"".join(self._body))
        self._body.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._parser = None  # it refers back to this object
        if (held := self._filter.flush()) and not self._request.transport.is_closing():
            self._request.write(held)
