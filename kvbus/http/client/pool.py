"""Opens connections to servers, and keeps them for the next request."""

import asyncio
import errno
import socket
import ssl
from base64 import b64encode
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from kvbus.http.client.exchange import AlreadyClosed, Exchange, NoResponse, Payload
from kvbus.http.client.pump import Pump
from kvbus.http.client.watchdog import Deadline
from kvbus.net.descriptors import is_shortage

_IDLE_SECONDS = 1.0  # a connection is kept for one to two of these; uvicorn closes its end after 5 s
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_UNTRUSTED = (
    "its certificate is not trusted, or is for another name; give its CA as `ca_file` or in SSL_CERT_FILE"
)


class Tls(NamedTuple):
    """How to check a server's certificate. The defaults are the system's CAs and the URL's host."""

    context: ssl.SSLContext | None = None
    server_name: str | None = None


class HostSilent(NoResponse):
    """The host did not even refuse the connection, so it will never close those that it has either."""


class OutOfSockets(NoResponse):
    """This process could not open a socket, which says nothing about the server."""


class HttpClient:
    """Sends requests to servers, each named by its base URL. Any failure is a NoResponse.

    With `keepalive`, TCP ends a request that has no time limit once its server's host has gone.

    Attributes:
        exchanges: Those that have not ended, by URL.
    """

    def __init__(self, *, connect_timeout: float = 2.0, keepalive: bool = False) -> None:
        self._connect_timeout = connect_timeout
        self._keepalive = keepalive
        self._pump = Pump()
        self.exchanges: dict[str, set[Exchange]] = {}
        self._idle: dict[str, list[asyncio.Transport]] = {}  # by URL, oldest first
        self._aged: set[asyncio.Transport] = set()  # those that have been idle since the last sweep
        self._sweep_timer: asyncio.TimerHandle | None = None

    async def send(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Payload,
        timeout: float | None,
        tls: Tls | None = None,
    ) -> Exchange:
        """Send a request, and return once the response's headers are in. Use the result in a `with` block."""
        request = (_request_head(url, method, target, headers, body), *body)
        if transport := self._take_idle(url):
            try:
                return await self._start(url, transport, request, timeout)
            except AlreadyClosed:
                pass
        return await self._start(url, await self._connect(url, tls or Tls()), request, timeout)

    def close(self) -> None:
        self._pump.close()
        if self._sweep_timer:
            self._sweep_timer.cancel()
        for transports in self._idle.values():
            for transport in transports:
                transport.abort()
        self._idle.clear()

    async def _start(
        self, url: str, transport: asyncio.Transport, request: Payload, timeout: float | None
    ) -> Exchange:
        reuse = partial(self._put_idle, url, transport)
        exchange = Exchange(transport, request, timeout, self._pump, reuse, partial(self._forget, url))
        self.exchanges.setdefault(url, set()).add(exchange)
        try:
            await exchange.read_head()
        except BaseException:
            exchange.__exit__()
            raise
        return exchange

    def _forget(self, url: str, exchange: Exchange) -> None:
        self.exchanges[url].remove(exchange)
        if not self.exchanges[url]:
            del self.exchanges[url]

    async def _connect(self, url: str, tls: Tls) -> asyncio.Transport:
        address, context, name = _address(url), None, None
        if address.secure:
            context, name = tls.context or _system_trust(), tls.server_name or address.host
        try:
            with Deadline(self._connect_timeout):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, address.host, address.port, ssl=context, server_hostname=name
                )
        except ssl.SSLCertVerificationError:
            raise NoResponse("unreachable", _UNTRUSTED) from None
        except OSError as error:
            is_silent = isinstance(error, TimeoutError) or error.errno in (
                errno.EHOSTUNREACH,
                errno.ENETUNREACH,
            )
            kind = OutOfSockets if is_shortage(error) else HostSilent if is_silent else NoResponse
            raise kind("unreachable", cause=error.strerror or "") from None
        except ValueError:
            raise NoResponse("unreachable") from None
        if transport.is_closing():
            raise NoResponse("unreachable")
        if self._keepalive:
            _turn_keepalive_on(transport.get_extra_info("socket"))
        return transport

    def _take_idle(self, url: str) -> asyncio.Transport | None:
        transports = self._idle.get(url)
        while transports:
            self._aged.discard(transport := transports.pop())
            if not transport.is_closing():
                return transport
        return None

    def _put_idle(self, url: str, transport: asyncio.Transport) -> None:
        transport.set_protocol(_Idle(transport))
        self._idle.setdefault(url, []).append(transport)
        if not self._sweep_timer:
            self._sweep_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._sweep)

    def _sweep(self) -> None:
        for transport in self._aged:
            transport.close()
        still_open = {url: [t for t in each if not t.is_closing()] for url, each in self._idle.items()}
        self._idle = {url: transports for url, transports in still_open.items() if transports}
        self._aged = {transport for transports in self._idle.values() for transport in transports}
        later = asyncio.get_running_loop().call_later
        self._sweep_timer = later(_IDLE_SECONDS, self._sweep) if self._idle else None


class _Idle(asyncio.Protocol):
    """Bytes that arrive between requests answer none of them, so they end the connection."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._transport.abort()


def _turn_keepalive_on(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class _Address(NamedTuple):
    host: str
    port: int
    secure: bool
    authority: str  # for the Host header
    prefix: str  # of every path
    login: str  # the URL's user and password in Base64, if it has them


@lru_cache(8192)
def _address(url: str) -> _Address:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            secure = parts.scheme == "https"
            authority = parts.netloc.rpartition("@")[2].encode("idna").decode()
            prefix = quote(parts.path.rstrip("/"), safe="/%:@")
            port = parts.port or (443 if secure else 80)
            login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else ""
            return _Address(
                parts.hostname, port, secure, authority, prefix, b64encode(login.encode()).decode()
            )
    except ValueError:
        pass
    raise NoResponse("unreachable", "its URL cannot be used; correct `url` or `advertise_url`")


def _request_head(url: str, method: str, target: str, headers: Mapping[str, str], body: Payload) -> bytes:
    address = _address(url)
    lines = [f"{method} {address.prefix}{target} HTTP/1.1", f"Host: {address.authority}"]
    lines += map(": ".join, headers.items())
    if address.login and "Authorization" not in headers:
        lines.append(f"Authorization: Basic {address.login}")
    if (length := sum(map(len, body))) or method != "GET":
        lines.append(f"Content-Length: {length}")
    head = "\r\n".join(lines)
    # A line break in a header would start a request of its own.
    if head.count("\n") == head.count("\r") == len(lines) - 1:
        return head.encode("latin-1", "replace") + b"\r\n\r\n"
    raise NoResponse("unreachable", "a header for it has a line break; correct its key or its plugin")


_system_trust = cache(ssl.create_default_context)
