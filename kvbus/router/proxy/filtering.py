"""Writes a response to its client through a `UsageFilter`."""

from collections.abc import Callable

import httptools

from kvbus.http.client.exchange import Exchange
from kvbus.http.server.messages import Request
from kvbus.upstream.usage_filter import UsageFilter

_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
_END_OF_EVENT_AND_CHUNK = b"\n\n\r\n"


class FilteredResponse:
    """The body of one response, whose headers have been sent."""

    __slots__ = ("_body", "_exchange", "_filter", "_has_ended", "_parser", "_request", "on_body")

    def __init__(self, request: Request, exchange: Exchange, usage_filter: UsageFilter) -> None:
        self._request = request
        self._exchange = exchange
        self._filter = usage_filter
        self._parser: httptools.HttpResponseParser | None = None
        self._body: list[bytes] = []
        self._has_ended = False
        self.on_body: Callable[[bytes], None] = self._body.append  # the parser calls this

    async def relay(self, note: Callable[[bytes], bool], *, framed: bool) -> None:
        """As `Exchange.relay`, and it also ends the response."""
        framed = framed and not self._exchange.is_complete  # a whole body need not be parsed a second time
        try:
            await self._exchange.relay(self._write_framed if framed else self._write, note, framed=framed)
            if not self._has_ended:
                self._request.write_last(self._filter.flush())
        finally:
            self._parser = None  # it refers back to this object
            if (held := self._filter.flush()) and not self._request.transport.is_closing():
                self._request.write(held)

    def _write(self, part: bytes) -> None:
        passed = self._filter.feed(part)
        if self._exchange.is_complete:
            self._has_ended = True
            self._request.write_last(passed + self._filter.flush())
        elif passed:
            self._request.write(passed)

    def _write_framed(self, data: bytes) -> None:
        """Chunks go out as they came, which costs least, until one may need a change or ends inside an event."""
        if not self._parser:
            if not data or (data.endswith(_END_OF_EVENT_AND_CHUNK) and not self._filter.may_change(data)):
                self._request.transport.write(data)
                return
            self._parser = httptools.HttpResponseParser(self)
            self._parser.feed_data(_CHUNKED_HEAD)
        self._parser.feed_data(data)
        self._write(b"".join(self._body))
        self._body.clear()
