"""The router's client for its engines."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from kvbus.base.throttle import Throttle
from kvbus.http.client.pool import HttpClient, Tls
from kvbus.net.addresses import without_login
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.own_bridge import OwnBridge
from kvbus.upstream.client import ApiKey, EngineClient

log = logging.getLogger("kvbus")


class FleetEngines(EngineClient):
    """Takes an engine's key and certificate check from the router's own bridge, if that has the engine."""

    def __init__(
        self,
        http: HttpClient,
        fleet: Fleet,
        bridge: OwnBridge | None,
        *,
        read_key: Callable[[], str],
        replaces_keys: bool,
        clock: Callable[[], float],
    ) -> None:
        """`read_key` gives the key of every other engine."""
        super().__init__(http)
        self.replaces_keys = replaces_keys
        self._fleet = fleet
        self._bridge = bridge
        self._clock = clock
        self._warnings = Throttle()
        self._newest_key = ApiKey(read_key(), read_key)
        # By URL, since engines take up a new key one at a time.
        self._keys: dict[str, ApiKey] = defaultdict(lambda: replace(self._newest_key))

    def key_of(self, url: str) -> ApiKey:
        return (self._bridge and self._bridge.api_key(url)) or self._keys[url]

    def tls_of(self, url: str) -> Tls:
        return self._bridge.tls(url) if self._bridge else Tls()

    def reload_keys(self) -> None:
        self._newest_key.reload()
        self._keys.clear()

    def forget_others(self) -> None:
        """Drop the keys of the engines that have left the fleet."""
        for url in self._keys.keys() - {worker.url for worker in self._fleet.workers.values()}:
            del self._keys[url]

    def on_key_refused(self, url: str, remedy: str) -> None:
        # The client's 401 looks like a fault of its own key, so only the log can tell the operator.
        if self._warnings.allows(url, self._clock()):
            log.warning("%s refuses the router's API key; %s", without_login(url), remedy)

    def on_unreachable(self, url: str) -> None:
        self._fleet.set_reachable(url, False, self._clock())
