"""Keeps the IP addresses of the fleet's engines, since a gateway cannot be sent a host name."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from kvbus.base.throttle import Throttle
from kvbus.net import dns
from kvbus.net.addresses import without_login
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.picker.addresses import Endpoint, Subset, parse_endpoint

log = logging.getLogger("kvbus")

_LONGEST_WAIT = 1.0  # seconds for which requests wait for the first lookup of a new engine's name


class Directory:
    """Call `catch_up` before asking about workers, and `close` at the end."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._warnings = fleet, Throttle()
        self._listed_models: object = None  # `Fleet.models` when the URLs were last read
        self._endpoints: dict[str, Sequence[Endpoint]] = {}  # by URL
        self._without_address: set[str] = set()  # URLs
        self._lookups: dict[str, asyncio.Task[None]] = {}  # by URL, for those that have a name
        self._awaited: set[asyncio.Future[None]] = set()  # first lookups

    async def catch_up(self) -> None:
        """Take in the engines that have joined or left."""
        if self._listed_models is not self._fleet.models:
            self._listed_models = self._fleet.models
            urls = {worker.url for worker in self._fleet.workers.values() if worker.url}
            for url in self._endpoints.keys() - urls:
                del self._endpoints[url]
                self._without_address.discard(url)
                if lookup := self._lookups.pop(url, None):
                    lookup.cancel()
            for url in urls - self._endpoints.keys():
                self._add(url)
        if awaited := set(self._awaited):
            await asyncio.wait(awaited, timeout=_LONGEST_WAIT)
            self._awaited -= awaited

    def endpoint(self, worker: FleetWorker, subset: Subset | None = None) -> Endpoint | None:
        """Where a gateway reaches this worker. It is None if that is unknown, or is outside the subset."""
        for endpoint in self._endpoints.get(worker.url, ()):
            if subset is None or endpoint in subset:
                return endpoint
        return None

    def has_every_address(self) -> bool:
        return self._listed_models is self._fleet.models and not self._without_address

    def is_at(self, worker: FleetWorker, endpoint: Endpoint) -> bool:
        return endpoint in self._endpoints.get(worker.url, ())

    def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()

    def _add(self, url: str) -> None:
        self._set(url, (), 0)
        parts = urlsplit(url)
        host, port = parts.hostname or "", 443 if parts.scheme == "https" else 80
        try:
            port = parts.port or port
        except ValueError:
            return self._warn(url, "its port is not valid; correct its `advertise_url`")
        if parts.path.strip("/"):
            self._warn(url, "a gateway takes only an address and a port; give it a URL with no path")
        elif dns.is_name(host):
            self._awaited.add(looked_up := asyncio.get_running_loop().create_future())
            self._lookups[url] = asyncio.create_task(self._follow_name(url, host, port, looked_up))
        else:
            self._set(url, [host], port)
        return None

    async def _follow_name(self, url: str, host: str, port: int, looked_up: asyncio.Future[None]) -> None:
        while True:
            # While DNS cannot say, the earlier addresses are the best guess.
            if (ips := await dns.resolve(host)) is not None:
                self._set(url, ips, port)
            if not self._endpoints[url]:
                self._warn(
                    url, "its name has no address here; check DNS, or give it a URL with an IP address"
                )
            with suppress(asyncio.InvalidStateError):
                looked_up.set_result(None)
            await asyncio.sleep(dns.INTERVAL)

    def _set(self, url: str, ips: Sequence[str], port: int) -> None:
        self._endpoints[url] = [Endpoint(found.ip, port) for ip in ips if (found := parse_endpoint(ip))]
        (self._without_address.discard if self._endpoints[url] else self._without_address.add)(url)

    def _warn(self, url: str, why: str) -> None:
        if self._warnings.allows(url, time.monotonic()):
            log.warning("%s gets no requests: %s", without_login(url), why)
