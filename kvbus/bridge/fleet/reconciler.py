"""Keeps the running instances equal to those that fleet discovery wants."""

import logging

from kvbus.bridge.config import MOST_ENGINES
from kvbus.bridge.engines.instance import BridgeResources, Instance
from kvbus.bridge.fleet.interfaces import FleetDiscovery

log = logging.getLogger("kvbus")


class Reconciler:
    """Starts new instances, stops unwanted ones and restarts those whose settings changed."""

    def __init__(self, discovery: FleetDiscovery, resources: BridgeResources) -> None:
        self.instances: dict[str, Instance] = {}
        self._discovery, self._resources = discovery, resources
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

    def _reconcile(self) -> None:
        # With only a part of its fleet, a router would become ready and send that part all the traffic.
        self.begun = self.begun or self._discovery.complete
        if not self.begun:
            return
        wanted = {config.name: config for config in self._discovery.wanted()}
        if len(wanted) > MOST_ENGINES:
            log.warning("a bridge follows at most %d engines; give the rest to another bridge", MOST_ENGINES)
            wanted = dict(list(wanted.items())[:MOST_ENGINES])
        # After an edit of a table, its engines are missing until they have been listed again.
        is_complete = self._discovery.complete
        for name, instance in list(self.instances.items()):
            if (is_complete or name in wanted) and wanted.get(name) != instance.config:
                self.instances.pop(name).close(removed=name not in wanted)
                log.info("%s: %s", name, "its settings changed" if name in wanted else "removed")
        for name, config in wanted.items():
            if name not in self.instances:
                self.instances[name] = Instance(config, self._resources)
            elif config.drained != self.instances[name].config.drained:
                log.info(
                    "%s: %s",
                    name,
                    "drained, as it is leaving or not ready" if config.drained else "ready again",
                )
                self.instances[name].set_drained(config.drained)
