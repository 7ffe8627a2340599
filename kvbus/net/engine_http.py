"""Requests to an engine's HTTP server."""

import socket
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_key
from kvbus.net.access import tls_context
from kvbus.net.addresses import without_login

TIMEOUT = 4.0
LARGEST_BODY = 256 << 20
_UNTIL_ANSWERED = aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT)
# The statuses that blame the request. Engines answer 500 when a request breaks their chat template.
_REFUSALS = (400, 413, 422, 500)
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}


def open_session() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=60, sock_connect=TIMEOUT, sock_read=TIMEOUT)
    # Engines' servers close a connection after five idle seconds; using one just then would fail.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2, socket_factory=_socket_with_keepalive)
    return aiohttp.ClientSession(timeout=timeout, connector=connector)


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    """A poll has no time limit, so TCP keepalive is what ends it when the engine's host has gone."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


class Refused(KvbusError):
    """The engine answered, but will not take this request."""


class EngineHttp:
    """The `kvbus.plugin.Http` that a plugin is given: a missing route is None, and a failure a KvbusError."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        api_key: str = "",
        ca_file: str | None = None,
        server_name: str | None = None,
        api_key_file: str | None = None,
    ) -> None:
        """`server_name` is the name on the certificate, for a `url` that has an IP address in its place.

        `api_key_file` is read again whenever the engine refuses the key, so that the key can be rotated.
        The attribute `api_key` has the key that was read last.
        """
        self.url = url
        self._session, self.api_key, self._api_key_file = session, api_key, api_key_file
        self._options: dict[str, Any] = {
            "ssl": tls_context(ca_file) or True,
            "server_hostname": server_name if url.startswith("https") else None,
            "allow_redirects": False,
        }

    async def text(self, path: str) -> str | None:
        body = await self._request("GET", self.url + path)
        return None if body is None else body.decode(errors="replace")

    async def json(self, path: str) -> Any:
        body = await self._request("GET", self.url + path)
        try:
            return None if body is None else msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise KvbusError(f"{without_login(self.url)}{path} does not give JSON; check the URL") from None

    async def post(self, url: str, on_answer: Callable[[], None] | None = None) -> bytes:
        """POST to a full URL, with no retry and no time limit: the engine will not resend a poll's events.

        `on_answer` is called when the answer begins, before its body has arrived.
        """
        body = await self._request("POST", url, on_answer, timeout=_UNTIL_ANSWERED)
        if body is None:
            raise KvbusError(f"{without_login(url)} does not exist; check the URL and the engine")
        return body

    async def post_json(self, path: str, body: Any) -> Any:
        """POST JSON to a route that answers with JSON. If the engine lacks it or rejects `body`, raise Refused."""
        answer = await self._request("POST", self.url + path, json=body)
        if answer is None:
            raise Refused(f"{without_login(self.url)}{path} does not exist, or does not know the model")
        return msgspec.json.decode(answer)

    def reread_key(self) -> str:
        if self._api_key_file:
            self.api_key = read_key("api_key_file", self._api_key_file)
        return self.api_key

    async def _request(
        self, method: str, url: str, on_answer: Callable[[], None] | None = None, **options: Any
    ) -> bytes | None:
        shown, key = without_login(url), self.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with self._session.request(
                method, url, headers=headers, **self._options, **options
            ) as response:
                if response.status in (404, 405):
                    return None
                if response.status in (401, 403):
                    if self.reread_key() != key:
                        return await self._request(method, url, on_answer, **options)
                    cause = "refuses the API key" if key else "wants an API key"
                    raise KvbusError(
                        f"{shown} {cause}; give the engine's key in `api_key_file` or KVBUS_API_KEY"
                    )
                if response.status != 200:
                    raise (Refused if response.status in _REFUSALS else KvbusError)(
                        f"{shown} answers with status {response.status}; it may still be loading"
                    )
                if on_answer:
                    on_answer()
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > LARGEST_BODY:
                        raise KvbusError(
                            f"{shown} gives an answer of over {LARGEST_BODY >> 20} MiB; check the URL"
                        )
                return bytes(body)
        except aiohttp.ClientConnectorCertificateError:
            raise KvbusError(
                f"{shown} has a certificate that is not trusted; give its CA as `ca_file`"
            ) from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise KvbusError(f"cannot reach {shown} ({cause}); check that the engine runs there") from None
