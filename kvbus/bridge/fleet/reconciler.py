"""Keeps the running instances equal to those that fleet discovery wants."""

import logging

from kvbus.bridge.config import MOST_ENGINES, InstanceConfig
from kvbus.bridge.engines.instance import BridgeResources, Instance
from kvbus.bridge.fleet.interfaces import Changes, FleetDiscovery
from kvbus.bridge.fleet.pools import PoolModels
from kvbus.stream.messages import Pool

log = logging.getLogger("kvbus")


class Reconciler:
    """Starts new instances, stops unwanted ones and restarts those whose settings changed."""

    def __init__(self, discovery: FleetDiscovery, resources: BridgeResources) -> None:
        self.instances: dict[str, Instance] = {}
        self._discovery = discovery
        self._resources = resources
        self._pool_models = PoolModels()
        self._is_in_step = False  # whether the instances are exactly the wanted ones
        self.begun = False  # whether the whole fleet has been known, and so its instances have been started

    def start(self) -> None:
        """Start the instances that are already known. A KvbusError here is a fault in the config."""
        self._reconcile()
        for instance in self.instances.values():
            instance.start()

    async def run(self) -> None:
        await self._discovery.watch(self._reconcile)

    def close(self) -> None:
        while self.instances:
            self.instances.popitem()[1].close()

    def pools(self) -> list[Pool]:
        return (
            self._pool_models.added_to(self._discovery.pools(), self.instances.values()) if self.begun else []
        )

    def _reconcile(self, changes: Changes | None = None) -> None:
        if changes is not None and self._is_in_step and len(self.instances) + len(changes) <= MOST_ENGINES:
            for name, config in changes.items():
                self._apply(name, config, is_gone=not config)
        elif self.begun or self._discovery.complete:
            # With only a part of its fleet, a router would become ready and send that part all the traffic.
            self.begun = True
            self._reconcile_all()

    def _reconcile_all(self) -> None:
        wanted = {config.name: config for config in self._discovery.wanted()}
        # After an edit of a table, its engines are missing until they have been listed again.
        is_complete = self._discovery.complete
        self._is_in_step = is_complete and len(wanted) <= MOST_ENGINES
        if len(wanted) > MOST_ENGINES:
            log.warning("a bridge follows at most %d engines; give the rest to another bridge", MOST_ENGINES)
            wanted = dict(list(wanted.items())[:MOST_ENGINES])
        urls = {config.url for config in wanted.values()}
        for name in self.instances.keys() - wanted.keys() if is_complete else ():
            self._apply(name, None, is_gone=self.instances[name].config.url not in urls)
        for name, config in wanted.items():
            self._apply(name, config)

    def _apply(self, name: str, config: InstanceConfig | None, *, is_gone: bool = False) -> None:
        """`is_gone` is False for an engine that is only being renamed, which routers should go on using."""
        instance = self.instances.get(name)
        if instance and instance.config != config:
            is_pod = instance.config.rank_in_pod is not None
            self.instances.pop(name).close(removed=not config, is_gone=is_gone and is_pod)
            log.info("%s: %s", name, "its settings changed" if config else "removed")
            instance = None
        if config and not instance:
            self.instances[name] = Instance(config, self._resources)
        elif config and instance and config.drained != instance.config.drained:
            log.info(
                "%s: %s", name, "drained, as it is leaving or not ready" if config.drained else "ready again"
            )
            instance.set_drained(config.drained)
