"""How the core reaches engines: with which key, and its own short requests to them."""

import logging
import time
from collections.abc import Callable, Mapping

from multidict import CIMultiDict

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.net.addresses import without_login
from kvbus.router.client.exchange import EngineFailure, Exchange, Payload
from kvbus.router.client.pool import EngineClient
from kvbus.router.core.own_bridge import OwnBridge

log = logging.getLogger("kvbus")

_NOT_ABOUT_OWN_REQUESTS = ("Content-Type", "Accept-Encoding")


class Engines:
    """Holds the client that every request to an engine goes through."""

    def __init__(self, bridge: OwnBridge, read_key: Callable[[], str], vouches: bool) -> None:
        """If the router `vouches` for its clients, their requests get the engine's key in place of their own."""
        self.client = EngineClient(bridge.tls)
        self._bridge, self._read_key, self._vouches = bridge, read_key, vouches
        self._first_key, self._warnings = read_key(), Throttle()
        self._later_keys: dict[str, str] = {}  # by URL, since engines take up a new key one at a time

    def own_headers(self, url: str) -> dict[str, str]:
        """The headers for a request that the router makes for itself."""
        key = self._bridge.api_key(url) or self._later_keys.get(url, self._first_key)
        return {"Authorization": f"Bearer {key}"} if key else {}

    def client_headers(self, url: str, headers: Mapping[str, str]) -> CIMultiDict[str]:
        """The headers for a request that is made on behalf of a client, who sent these."""
        sent = CIMultiDict(headers)
        if self._vouches:
            sent.update(self.own_headers(url))
        return sent

    async def send(
        self, url: str, method: str, target: str, headers: Mapping[str, str], body: Payload, timeout: float
    ) -> Exchange:
        """As `EngineClient.send`, for a client's request with the headers from `client_headers`."""
        exchange = await self.client.send(url, method, target, headers, body, timeout)
        if exchange.status == 401 and self._vouches and (renewed := self._with_new_key(url, headers)):
            exchange.__exit__()
            return await self.client.send(url, method, target, renewed, body, timeout)
        return exchange

    async def get(
        self, url: str, path: str, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, bytearray]:
        """Return the status and body, or raise an EngineFailure. `timeout` is the longest silence."""
        return await self._fetch(url, "GET", path, _plain(headers), (), timeout)

    async def post(
        self, url: str, path: str, headers: Mapping[str, str], json: Payload, timeout: float | None
    ) -> tuple[int, bytearray]:
        """As `get`, for a request that is harmless to repeat. With no `timeout`, the caller has a deadline."""
        sent = _plain(headers)
        sent["Content-Type"] = "application/json"
        return await self._fetch(url, "POST", path, sent, json, timeout)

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
            status, answer = await self.client.fetch(url, method, path, headers, body, timeout)
            is_own_key = status == 401 and (self._vouches or self._has_own_key(url, headers))
            if not (is_own_key and (renewed := self._with_new_key(url, headers))):
                return status, answer
            headers = renewed
        except EngineFailure as failure:
            if failure.fault != "broke":  # which may only mean that a kept connection was closing
                raise
        return await self.client.fetch(url, method, path, headers, body, timeout)

    def _has_own_key(self, url: str, headers: Mapping[str, str]) -> bool:
        return headers.get("Authorization", "") == self.own_headers(url).get("Authorization")

    def _with_new_key(self, url: str, refused: Mapping[str, str]) -> CIMultiDict[str] | None:
        """Read the engine's key again, as it may have been rotated. Return None if it is the refused one."""
        remedy = "give its key in `api_key_file` or KVBUS_API_KEY_FILE"
        try:
            self._bridge.reread_api_key(url)
            self._later_keys[url] = self._read_key()
        except KvbusError as error:
            remedy = str(error)
        renewed = CIMultiDict(refused)
        renewed.update(self.own_headers(url))
        if renewed.get("Authorization") != refused.get("Authorization"):
            return renewed
        # The client's 401 looks like a fault of its own key, so only the log can tell the operator.
        if self._warnings.allows(url, time.monotonic()):
            log.warning("%s refuses the router's API key; %s", without_login(url), remedy)
        return None


def _plain(headers: Mapping[str, str]) -> CIMultiDict[str]:
    plain = CIMultiDict(headers)
    for name in _NOT_ABOUT_OWN_REQUESTS:
        plain.popall(name, None)
    return plain
