"""Keeps the fleet up to date from the index."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kvbus.base.terms import LIVE
from kvbus.consumer.follower import Follower, KnownWorker
from kvbus.consumer.index import Index
from kvbus.router.fleet.engines import FleetEngines
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.own_bridge import OwnBridge
from kvbus.router.fleet.worker import UNHEARD, FleetWorker
from kvbus.selection import Worker
from kvbus.selection.dispatcher import Dispatcher
from kvbus.stream.messages import Description

_SYNC_EVERY = 0.25
_LOAD_TIMEOUT = 30.0
_OWN_BRIDGE = ""  # its name in the fleet, which no bridge on a bus can have


@dataclass(kw_only=True)
class FleetTracker:
    """Copies the index's workers into the fleet and on to the selector."""

    index: Index
    follower: Follower
    fleet: Fleet
    dispatcher: Dispatcher
    bridge: OwnBridge | None
    engines: FleetEngines
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._was_ready = False
        self._started_at = self.clock()
        self._listed_models: object = None  # `Fleet.models` when the selector was last given the workers
        self._reported: dict[str, Mapping[str, int]] = {}  # the counters last passed on, by worker

    @property
    def loaded(self) -> bool:
        """Whether the index has been ready, or has had long enough. One dead bridge must not stop a router."""
        return self._was_ready or self.clock() - self._started_at > _LOAD_TIMEOUT

    def catch_up(self) -> None:
        """Call this when a request arrives, so that it need not miss the changes that the bridge is gathering."""
        if self.bridge:
            self.bridge.catch_up()

    def current(self) -> Fleet:
        """The fleet as the index has it at this moment, for an answer that must not be a sync behind."""
        self.sync()
        return self.fleet

    def description(self, worker: str) -> Description | None:
        """The worker as the index has it now. The fleet may be a moment behind."""
        return self.follower.description(worker)

    def serving(self, model: str) -> Sequence[FleetWorker]:
        """As `Fleet.serving`, but it also finds a model that has appeared since the last sync."""
        if model not in self.fleet.models:
            self.sync()
        return self.fleet.serving(model)

    def sync(self) -> None:
        self._was_ready |= self.index.ready
        now = self.clock()
        gone = [self.follower.gone_workers.popleft() for _ in range(len(self.follower.gone_workers))]
        known = self.follower.known_workers()
        own = {name for name, worker in self.fleet.workers.items() if worker.bridge == _OWN_BRIDGE}
        for name, description in self.bridge.descriptions().items() if self.bridge else ():
            own.add(name)
            # Even if the bus has never carried this worker, requests can be routed to it by load.
            if description and description.url and name not in known:
                known[name] = KnownWorker(description, UNHEARD, _OWN_BRIDGE)
        # The router's own bridge is known to run even when it has no worker left, so the fleet can tell
        # that a worker of that bridge was removed.
        for name in own & known.keys():
            known[name] = known[name]._replace(bridge=_OWN_BRIDGE)
        pools = self.follower.pools
        running = [_OWN_BRIDGE, *self.follower.emptied_bridges, *pools.running_bridges(now)]
        for name in self.fleet.sync(known, now, running=running, gone=set(gone)):
            self._reported.pop(name, None)
        # While a bridge is away, its pools count for as long as its workers do.
        bridges = {worker.bridge for worker in self.fleet.workers.values()}.union(running)
        self.fleet.pools = [heard.pool for heard in pools.by_name.values() if heard.bridges[0] in bridges]
        if self._listed_models is not self.fleet.models:
            self._listed_models = self.fleet.models
            self.dispatcher.set_workers(_for_selector(self.fleet), _announcers(self.fleet))
            self.engines.forget_others()
        for worker in self.fleet.workers.values():
            if worker.counters and worker.counters is not self._reported.get(worker.name):
                self._report(worker)
        self.dispatcher.tick()

    def _report(self, worker: FleetWorker) -> None:
        """Give the selector what a new heartbeat says."""
        selector, counters = self.dispatcher.selector, worker.counters
        if counters.get("clears", 0) > self._reported.get(worker.name, counters).get("clears", 0):
            selector.forget(worker.name)
        self._reported[worker.name] = counters
        load, at = worker.load or (None, 0.0)
        selector.report(worker.name, at, load, counters.get("stored_tokens"))

    async def keep_in_sync(self) -> None:
        while True:
            self.sync()
            await asyncio.sleep(_SYNC_EVERY)


def _for_selector(fleet: Fleet) -> list[Worker]:
    ranks = Counter(worker.instance for worker in fleet.workers.values())
    return [
        Worker(
            worker.name,
            worker.instance,
            worker.role,
            worker.description.accuracy if worker.state == LIVE else "at_least",  # it then matches nothing
            addressable=bool(worker.description.headers) or ranks[worker.instance] == 1,
            model=worker.model,
        )
        for worker in fleet.workers.values()
    ]


def _announcers(fleet: Fleet) -> list[str]:
    """One worker of each model. Only a worker that a bridge reports can carry a message."""
    heard = (
        [worker.name for worker in workers if worker.state != UNHEARD] for workers in fleet.models.values()
    )
    return [names[0] for names in heard if names]
