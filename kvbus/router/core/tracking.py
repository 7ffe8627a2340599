"""Keeps the fleet up to date: from the index, and by asking the engines when the index cannot tell."""

import asyncio
from collections.abc import Callable, Sequence

import aiohttp

from kvbus.consumer.follower import Follower, KnownWorker
from kvbus.consumer.index import Index
from kvbus.router.core.fleet import UNHEARD, Fleet, FleetWorker
from kvbus.router.core.own_bridge import OwnBridge
from kvbus.stream.messages import Description

_SYNC_EVERY = 0.1
_CHECK_EVERY, _CHECK_TIMEOUT = 0.5, 2.0
_LOAD_TIMEOUT = 30.0
_OWN_BRIDGE = ""  # its name in the fleet, which no bridge on a bus can have


class FleetTracker:
    """Owns the `Fleet`. It copies the index's workers into it, and checks the engines that are in doubt."""

    def __init__(
        self,
        index: Index,
        follower: Follower,
        bridge: OwnBridge,
        session: aiohttp.ClientSession,
        clock: Callable[[], float],
    ) -> None:
        self.index, self.fleet = index, Fleet()
        self.on_sync: list[Callable[[Sequence[str]], None]] = []  # each gets the workers just forgotten
        self._follower, self._bridge, self._session, self._clock = follower, bridge, session, clock
        self._was_ready, self._started_at = False, clock()

    @property
    def loaded(self) -> bool:
        """Whether the index has been ready, or has had long enough. One dead bridge must not stop a router."""
        return self._was_ready or self._clock() - self._started_at > _LOAD_TIMEOUT

    def current(self) -> Fleet:
        """The fleet as the index has it at this moment, for an answer that must not be a sync behind."""
        self.sync()
        return self.fleet

    def description(self, worker: str) -> Description | None:
        """The worker as the index has it now. The fleet may be a moment behind."""
        return self._follower.description(worker)

    def serving(self, model: str) -> Sequence[FleetWorker]:
        """As `Fleet.serving`, but it also finds a model that has appeared since the last sync."""
        if model not in self.fleet.models:
            self.sync()
        return self.fleet.serving(model)

    def sync(self) -> None:
        self._was_ready |= self.index.ready
        known = self._follower.known_workers()
        own = {name for name, worker in self.fleet.workers.items() if worker.bridge == _OWN_BRIDGE}
        for name, description in self._bridge.descriptions().items():
            own.add(name)
            # Even if the bus has never carried this worker, requests can be routed to it by load.
            if description and description.url and name not in known:
                known[name] = KnownWorker(description, UNHEARD, _OWN_BRIDGE)
        # The router's own bridge is known to run even when it has no worker left, so the fleet can tell
        # that a worker of that bridge was removed.
        for name in own & known.keys():
            known[name] = known[name]._replace(bridge=_OWN_BRIDGE)
        forgotten = self.fleet.sync(known, self._clock(), running=[_OWN_BRIDGE])
        for listener in self.on_sync:
            listener(forgotten)

    async def keep_in_sync(self) -> None:
        while True:
            self.sync()
            await asyncio.sleep(_SYNC_EVERY)

    async def check_health(self) -> None:
        """Check each engine in a task of its own, so that one that hangs does not delay the others."""
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as checks:
            while True:
                running = {url: check for url, check in running.items() if not check.done()}
                for url in self.fleet.urls_to_check(self._clock()) - running.keys():
                    running[url] = checks.create_task(self._check(url))
                await asyncio.sleep(_CHECK_EVERY)

    async def _check(self, url: str) -> None:
        # Every engine has this route, and unlike some engines' /health it generates no token.
        # A 401 also shows that the engine is up.
        try:
            tls = self._bridge.tls_options(url)
            async with (
                asyncio.timeout(_CHECK_TIMEOUT),
                self._session.get(f"{url}/v1/models", allow_redirects=False, **tls) as response,
            ):
                reachable = response.status < 500
        except (aiohttp.ClientError, TimeoutError, ValueError):
            reachable = False
        self.fleet.set_reachable(url, reachable, self._clock())
