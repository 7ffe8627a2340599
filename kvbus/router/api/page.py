"""The routes of the report's page. They hold no figures: the page gets those from /report, with the token."""

import asyncio
import gzip
from functools import cache
from importlib.metadata import version

from multidict import CIMultiDict

from kvbus.analytics.page import document
from kvbus.base.errors import KvbusError
from kvbus.http.errors import Unavailable
from kvbus.http.server.messages import Response
from kvbus.router.server.routes import Call, Route

_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
_PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "frame-ancestors 'self'",  # the document has the rest of its policy
    "Referrer-Policy": "no-referrer",
}


class PageRoutes:
    def __init__(self) -> None:
        self.routes = [
            Route("GET", "/ui", self.page, needs_token=False),
            Route("GET", "/ui/", self.redirect, status=308, needs_token=False),
            Route("GET", f"/{document.CHART_LIBRARY}", self.chart_library, needs_token=False),
        ]
        self._library: asyncio.Future[tuple[bytes, bytes]] | None = None

    async def page(self, call: Call) -> Response:
        """The report as a web page."""
        return Response(200, _page(), CIMultiDict(_HEADERS | _PAGE_HEADERS))

    async def redirect(self, call: Call) -> Response:
        """Leads to /ui, from which the page's relative addresses count."""
        return Response(308, headers=CIMultiDict({"Location": "../ui"}))

    async def chart_library(self, call: Call) -> Response:
        """The page's chart library."""
        # It has several megabytes, so it is read and compressed once, and not on the loop that relays requests.
        self._library = self._library or asyncio.ensure_future(asyncio.to_thread(_read_library))
        try:
            plain, compressed = await asyncio.shield(self._library)
        except KvbusError as error:
            raise Unavailable(str(error)) from None
        asked = call.request.headers
        headers = CIMultiDict(_HEADERS | {"ETag": _library_tag(), "Vary": "Accept-Encoding"})
        headers["Content-Type"] = "text/javascript; charset=utf-8"
        if asked.get("If-None-Match") == _library_tag():
            return Response(304, headers=headers)
        if "gzip" not in asked.get("Accept-Encoding", ""):
            return Response(200, plain, headers)
        headers["Content-Encoding"] = "gzip"
        return Response(200, compressed, headers)


@cache
def _page() -> bytes:
    return document.live_page().encode()


@cache
def _library_tag() -> str:
    return f'W/"{version("plotly")}"'


def _read_library() -> tuple[bytes, bytes]:
    plain = document.chart_library()
    return plain, gzip.compress(plain, compresslevel=4)
