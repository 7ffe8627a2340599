"""Carries one request to an engine, and its response back as it comes."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from kvbus.router.proxy.proof import Tail
from kvbus.router.wire import TOKEN_HEADER

_CONNECT_TIMEOUT = 2.0
_UNTRUSTED = "; its certificate is not trusted, or is for another name; give its CA in SSL_CERT_FILE"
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
    advice: str = ""


def forwarded(headers: Mapping[str, str], but: frozenset[str] = _NOT_FORWARDED) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    dropped = _HOP_BY_HOP | but | named
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def open_session() -> aiohttp.ClientSession:
    # A kept connection may be closing as it is reused, and then nobody knows whether the request arrived.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


class Relay:
    def __init__(
        self, session: aiohttp.ClientSession, tls: Callable[[str], dict[str, Any]], timeout: float
    ) -> None:
        self._session, self._tls, self._timeout = session, tls, timeout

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
                    **self._tls(url),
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
        except aiohttp.ClientConnectorCertificateError:
            ending = Ending("unreachable", advice=_UNTRUSTED)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError):
            ending = Ending("broke" if response is not None else "unreachable", response)
        except TimeoutError:
            ending = Ending("abandoned" if writing else "stalled", response)
        except (aiohttp.ClientError, ConnectionError):
            ending = Ending("abandoned" if writing else "broke", response)
        if response is not None and request.transport:
            request.transport.close()  # with no proper end, so that a part is not taken for the whole
        return ending
