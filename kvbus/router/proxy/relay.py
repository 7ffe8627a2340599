"""Carries one request to an engine, and its response back as it comes."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from kvbus.router.proxy.proof import Tail
from kvbus.router.wire import TOKEN_HEADER

_CONNECT_TIMEOUT = 2.0
_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
# The body has been read and decompressed, so what described it no longer holds.
_NOT_FORWARDED = frozenset({"host", "expect", "content-length", "content-encoding", TOKEN_HEADER.lower()})


class Ending(NamedTuple):
    how: Literal[
        "answered", "unreachable", "stalled", "broke", "abandoned"
    ]  # only "unreachable" sent nothing
    response: web.StreamResponse | None = None  # if the client has had its headers


def forwarded(headers: Mapping[str, str], but: frozenset[str] = _NOT_FORWARDED) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    dropped = _HOP_BY_HOP | but | named
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def open_session(trusted: ssl.SSLContext) -> aiohttp.ClientSession:
    # A kept connection may be closing as it is reused, and then nobody knows whether the request arrived.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=trusted),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


class Relay:
    def __init__(self, session: aiohttp.ClientSession, timeout: float) -> None:
        self._session, self._timeout = session, timeout

    async def send(
        self,
        request: web.Request,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        added: Mapping[str, str],
        tail: Tail,
        on_first: Callable[[], object],
    ) -> Ending:
        """Cancelling this closes the connection, which makes the engine give the request up."""
        loop, response, writing = asyncio.get_running_loop(), None, False
        try:
            async with (
                asyncio.timeout(self._timeout) as silence,
                self._session.post(
                    URL(str(URL(url)).rstrip("/") + request.rel_url.raw_path_qs, encoded=True),
                    data=body,
                    headers=headers,
                    allow_redirects=False,
                ) as upstream,
            ):
                response = web.StreamResponse(
                    status=upstream.status, headers=forwarded(upstream.headers, frozenset())
                )
                response.headers.update(added)
                writing = True
                await response.prepare(request)
                writing, first = False, True
                async for chunk in upstream.content.iter_any():
                    if first:
                        first = False
                        on_first()
                    tail.add(chunk)
                    silence.reschedule(loop.time() + self._timeout)
                    writing = True
                    await response.write(chunk)
                    writing = False
                return Ending("answered", response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError):
            ending = Ending("broke" if response is not None else "unreachable", response)
        except TimeoutError:
            ending = Ending("abandoned" if writing else "stalled", response)
        except (aiohttp.ClientError, ConnectionError):
            ending = Ending("abandoned" if writing else "broke", response)
        if response is not None and request.transport:
            request.transport.close()  # with no proper end, so that a part is not taken for the whole
        return ending
