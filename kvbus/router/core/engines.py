"""How the core reaches engines: with which key, and its own short requests to them."""

from collections.abc import Mapping

from multidict import CIMultiDict

from kvbus.router.client.exchange import EngineFailure, Payload
from kvbus.router.client.pool import EngineClient
from kvbus.router.core.own_bridge import OwnBridge

_NOT_ABOUT_OWN_REQUESTS = ("Content-Type", "Accept-Encoding")


class Engines:
    """Holds the client that every request to an engine goes through."""

    def __init__(self, bridge: OwnBridge, default_key: str, vouches: bool) -> None:
        """If the router `vouches` for its clients, their requests get the engine's key in place of their own."""
        self.client = EngineClient(bridge.tls)
        self._bridge, self._default_key, self._vouches = bridge, default_key, vouches

    def own_headers(self, url: str) -> dict[str, str]:
        """The headers for a request that the router makes for itself."""
        key = self._bridge.api_key(url) or self._default_key
        return {"Authorization": f"Bearer {key}"} if key else {}

    def client_headers(self, url: str, headers: Mapping[str, str]) -> CIMultiDict[str]:
        """The headers for a request that is made on behalf of a client, who sent these."""
        sent = CIMultiDict(headers)
        if self._vouches:
            sent.update(self.own_headers(url))
        return sent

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
            return await self.client.fetch(url, method, path, headers, body, timeout)
        except EngineFailure as failure:
            if failure.fault != "broke":  # which may only mean that a kept connection was closing
                raise
        return await self.client.fetch(url, method, path, headers, body, timeout)


def _plain(headers: Mapping[str, str]) -> CIMultiDict[str]:
    plain = CIMultiDict(headers)
    for name in _NOT_ABOUT_OWN_REQUESTS:
        plain.popall(name, None)
    return plain
