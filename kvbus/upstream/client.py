"""Sends requests to engines, each with its own key and certificate check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from multidict import CIMultiDict

from kvbus.base.errors import KvbusError
from kvbus.http.client.exchange import Exchange, NoResponse, Payload
from kvbus.http.client.pool import HttpClient, OutOfSockets, Tls
from kvbus.net.access import tls_context

LARGEST_ANSWER = 256 << 20  # a rendered chat holds its images' tensors

_NOT_ABOUT_OWN_REQUESTS = ("Content-Type", "Accept-Encoding")


@dataclass
class ApiKey:
    """An engine's key, or an empty one. It is read again when the engine refuses it, so it can be rotated."""

    value: str = field(default="", repr=False)
    read: Callable[[], str] | None = None  # it may raise a KvbusError

    def reload(self) -> None:
        if self.read:
            self.value = self.read()


class EngineClient:
    """Names each engine by its root URL. Any failure is a NoResponse.

    All engines get the same `key` and `tls`, unless a subclass looks them up by URL.
    """

    replaces_keys = True
    """Whether a request that is made for a client gets the engine's key in place of the client's."""

    def __init__(self, http: HttpClient, key: ApiKey | None = None, tls: Tls | None = None) -> None:
        self._http = http
        self._key = key or ApiKey()
        self._tls = tls or Tls()

    def key_of(self, url: str) -> ApiKey:
        return self._key

    def tls_of(self, url: str) -> Tls:
        return self._tls

    def reload(self, ca_file: str | None) -> None:
        """Read the key again, and trust the CAs that `ca_file` has now. A bad file is a KvbusError."""
        self._key.reload()
        self._tls = self._tls._replace(context=tls_context(ca_file))

    def on_key_refused(self, url: str, remedy: str) -> None:
        """Called when an engine refuses its key, and there is no newer one."""

    def on_unreachable(self, url: str) -> None:
        """Called when a `post` could not connect."""

    def own_headers(self, url: str) -> dict[str, str]:
        """The headers for a request that is made for nobody else."""
        key = self.key_of(url).value
        return {"Authorization": f"Bearer {key}"} if key else {}

    def client_headers(self, url: str, headers: Mapping[str, str]) -> CIMultiDict[str]:
        """The headers for a request that is made on behalf of a client, who sent these."""
        sent = CIMultiDict(headers)
        if self.replaces_keys:
            sent.update(self.own_headers(url))
        return sent

    async def send(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Payload,
        timeout: float | None,
    ) -> Exchange:
        """As `HttpClient.send`. If the engine refuses its own key, the request is repeated with any newer one."""
        tls = self.tls_of(url) if url.startswith("https") else None
        exchange = await self._http.send(url, method, target, headers, body, timeout, tls)
        # A proxy before the engine may answer a wrong key with 403.
        if exchange.status in (401, 403) and self._has_own_key(url, headers):
            renewed, remedy = self._with_new_key(url, headers)
            if renewed.get("Authorization") != headers.get("Authorization"):
                exchange.__exit__()
                return await self._http.send(url, method, target, renewed, body, timeout, tls)
            if exchange.status == 401:
                self.on_key_refused(url, remedy)
        return exchange

    async def get(
        self, url: str, path: str, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, bytearray]:
        """Return the status and the whole body. `timeout` is the longest silence."""
        return await self._fetch(url, "GET", path, _plain(headers), (), timeout)

    async def post(
        self, url: str, path: str, headers: Mapping[str, str], json: Payload, timeout: float | None
    ) -> tuple[int, bytearray]:
        """As `get`, for a request that is harmless to repeat. With no `timeout`, the caller has a deadline."""
        sent = _plain(headers)
        sent["Content-Type"] = "application/json"
        try:
            return await self._fetch(url, "POST", path, sent, json, timeout)
        except NoResponse as failure:
            if failure.fault == "unreachable" and not isinstance(failure, OutOfSockets):
                self.on_unreachable(url)
            raise

    async def _fetch(
        self,
        url: str,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Payload,
        timeout: float | None,
    ) -> tuple[int, bytearray]:
        try:
            return await read_whole(await self.send(url, method, path, headers, body, timeout))
        except NoResponse as failure:
            if failure.fault != "broke":  # which may only mean that a kept connection was closing
                raise
        return await read_whole(await self.send(url, method, path, headers, body, timeout))

    def _has_own_key(self, url: str, headers: Mapping[str, str]) -> bool:
        return self.replaces_keys or headers.get("Authorization", "") == self.own_headers(url).get(
            "Authorization"
        )

    def _with_new_key(self, url: str, headers: Mapping[str, str]) -> tuple[CIMultiDict[str], str]:
        """Read the engine's key again. Return the headers with that key, and a remedy in case it is no better."""
        remedy = "give its key in `api_key_file` or KVBUS_API_KEY_FILE"
        key = self.key_of(url)
        try:
            key.reload()
        except KvbusError as error:
            remedy = str(error)
        renewed = CIMultiDict(headers)
        renewed.update(self.own_headers(url))
        return renewed, remedy


async def read_whole(exchange: Exchange) -> tuple[int, bytearray]:
    """Return a response's status and body, and end the exchange."""
    with exchange:
        if (answer := await exchange.read(LARGEST_ANSWER)) is None:
            raise NoResponse("broke", f"it gives an answer of over {LARGEST_ANSWER >> 20} MiB; check the URL")
        return exchange.status, answer


def _plain(headers: Mapping[str, str]) -> CIMultiDict[str]:
    plain = CIMultiDict(headers)
    for name in _NOT_ABOUT_OWN_REQUESTS:
        plain.popall(name, None)
    return plain
