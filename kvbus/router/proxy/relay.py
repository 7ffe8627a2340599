"""Carries one request to an engine, and the response back to the client as it arrives."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from kvbus.router.core.lease import Lease
from kvbus.router.core.outcomes import Outcome
from kvbus.router.server.routes import TOKEN_HEADER

_CONNECT_TIMEOUT = 2.0
_UNTRUSTED = "its certificate is not trusted, or is for another name; give its CA in SSL_CERT_FILE"
_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
# The router has read and decompressed the body, so the headers that described it are no longer true.
_NOT_FOR_ENGINES = frozenset({"host", "expect", "content-length", "content-encoding", TOKEN_HEADER.lower()})


class RelayResult(NamedTuple):
    outcome: Outcome
    response: web.StreamResponse | None = None  # set once the client has been sent the response's headers
    advice: str = ""  # a remedy for the log


def forwarded(headers: Mapping[str, str], without: frozenset[str] = _NOT_FOR_ENGINES) -> CIMultiDict[str]:
    """The headers that a proxy passes on: all but the hop-by-hop ones, and those in `without`."""
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    dropped = _HOP_BY_HOP | without | named
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def open_session() -> aiohttp.ClientSession:
    # Each request gets a new connection. A reused one may be closing, and then nobody can tell whether the
    # engine got the request.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


class Relay:
    """Sends leased requests to their workers, and says how each ended."""

    def __init__(
        self, session: aiohttp.ClientSession, tls_options: Callable[[str], dict[str, Any]], timeout: float
    ) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        self._session, self._tls_options, self._timeout = session, tls_options, timeout

    async def send(self, request: web.Request, lease: Lease, added: Mapping[str, str]) -> RelayResult:
        """Relay the request to the lease's worker, with the `added` headers on the response.

        Cancelling this closes the connection to the engine, which makes it abort the request.
        """
        loop, response = asyncio.get_running_loop(), None
        writing = False  # whether a failure now would be the client's, and not the engine's
        try:
            async with (
                asyncio.timeout(self._timeout) as silence,
                self._session.post(
                    URL(str(URL(lease.url)).rstrip("/") + request.rel_url.raw_path_qs, encoded=True),
                    data=lease.body,
                    headers=lease.headers,
                    allow_redirects=False,
                    **self._tls_options(lease.url),
                ) as upstream,
            ):
                response = web.StreamResponse(
                    status=upstream.status, headers=forwarded(upstream.headers, frozenset())
                )
                response.headers.update(added)
                writing = True
                await response.prepare(request)
                writing = False
                async for chunk in upstream.content.iter_any():
                    lease.received(chunk)
                    silence.reschedule(loop.time() + self._timeout)
                    writing = True
                    await response.write(chunk)
                    writing = False
                return RelayResult("answered", response)
        except aiohttp.ClientConnectorCertificateError:
            result = RelayResult("unreachable", advice=_UNTRUSTED)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError):
            result = RelayResult("broke" if response is not None else "unreachable", response)
        except TimeoutError:
            result = RelayResult("abandoned" if writing else "stalled", response)
        except (aiohttp.ClientError, ConnectionError):
            result = RelayResult("abandoned" if writing else "broke", response)
        if response is not None and request.transport:
            # Cut the connection with no proper end, so that the client cannot take a part for the whole.
            request.transport.close()
        return result
