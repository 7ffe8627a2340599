"""Opens connections to engines, and keeps them for the next request."""

import asyncio
import errno
import ssl
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from kvbus.router.client.exchange import AlreadyClosed, EngineFailure, Exchange, Payload
from kvbus.router.client.pump import Pump
from kvbus.router.client.watchdog import Deadline

_CONNECT_TIMEOUT = 2.0
_IDLE_SECONDS = 1.0  # a connection is kept for one to two of these; engines close theirs after 5 s
_LARGEST_ANSWER = 256 << 20  # a rendered chat holds its images' tensors
_UNTRUSTED = "its certificate is not trusted, or is for another name; give its CA in SSL_CERT_FILE"
_OWN_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Tls(NamedTuple):
    """How to check an engine's certificate. The defaults are the system's CAs and the URL's host."""

    context: ssl.SSLContext | None = None
    server_name: str | None = None


class OutOfSockets(EngineFailure):
    """The router could not open a socket, which says nothing about the engine."""


class EngineClient:
    """Sends requests to engines, each named by its base URL. Any failure is an EngineFailure."""

    def __init__(self, tls_for: Callable[[str], Tls]) -> None:
        self._tls_for, self._pump = tls_for, Pump()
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
    ) -> Exchange:
        """Send a request, and return once the response's headers are in. Use the result in a `with` block."""
        request = (_request_head(url, method, target, headers, body), *body)
        if transport := self._take_idle(url):
            try:
                return await self._start(url, transport, request, timeout)
            except AlreadyClosed:
                pass
        return await self._start(url, await self._connect(url), request, timeout)

    async def fetch(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Payload,
        timeout: float | None,
    ) -> tuple[int, bytearray]:
        """As `send`, but return the response's status and whole body."""
        with await self.send(url, method, target, headers, body, timeout) as exchange:
            if (answer := await exchange.read(_LARGEST_ANSWER)) is None:
                raise EngineFailure("broke")
            return exchange.status, answer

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
        exchange = Exchange(transport, request, timeout, self._pump, partial(self._put_idle, url, transport))
        try:
            await exchange.read_head()
        except BaseException:
            exchange.__exit__()
            raise
        return exchange

    async def _connect(self, url: str) -> asyncio.Transport:
        address, context, name = _address(url), None, None
        if address.secure:
            tls = self._tls_for(url)
            context, name = tls.context or _system_trust(), tls.server_name or address.host
        try:
            with Deadline(_CONNECT_TIMEOUT):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, address.host, address.port, ssl=context, server_hostname=name
                )
        except ssl.SSLCertVerificationError:
            raise EngineFailure("unreachable", _UNTRUSTED) from None
        except (OSError, ValueError) as error:
            kind = OutOfSockets if getattr(error, "errno", None) in _OWN_SHORTAGES else EngineFailure
            raise kind("unreachable") from None
        if transport.is_closing():
            raise EngineFailure("unreachable")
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


class _Address(NamedTuple):
    host: str
    port: int
    secure: bool
    authority: str  # for the Host header
    prefix: str  # of every path


@lru_cache(8192)
def _address(url: str) -> _Address:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            secure = parts.scheme == "https"
            authority = parts.netloc.rpartition("@")[2].encode("idna").decode()
            prefix = quote(parts.path.rstrip("/"), safe="/%:@")
            return _Address(parts.hostname, parts.port or (443 if secure else 80), secure, authority, prefix)
    except ValueError:
        pass
    raise EngineFailure("unreachable", "its URL cannot be used; correct `url` or `advertise_url`")


def _request_head(url: str, method: str, target: str, headers: Mapping[str, str], body: Payload) -> bytes:
    address = _address(url)
    lines = [f"{method} {address.prefix}{target} HTTP/1.1", f"Host: {address.authority}"]
    lines += map(": ".join, headers.items())
    if (length := sum(map(len, body))) or method != "GET":
        lines.append(f"Content-Length: {length}")
    head = "\r\n".join(lines)
    # A worker's headers come from the bus, and a line break in one would start a request of its own.
    if head.count("\n") == head.count("\r") == len(lines) - 1:
        return head.encode("latin-1", "replace") + b"\r\n\r\n"
    raise EngineFailure("unreachable", "a header for it has a line break; correct its key or its plugin")


_system_trust = cache(ssl.create_default_context)
