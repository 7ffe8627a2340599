"""Keeps the running instances equal to the config, as the file is edited and as DNS answers change."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.bridge.config import MOST_ENGINES, BridgeConfig, InstanceConfig
from kvbus.bridge.instance import Instance, Shared
from kvbus.net import addresses, dns
from kvbus.plugin import ZmqSource

log = logging.getLogger("kvbus")

_STEP = 0.25


class Fleet:
    def __init__(self, config: BridgeConfig, shared: Shared) -> None:
        self.instances: dict[str, Instance] = {}
        self._config, self._shared = config, shared
        self._entries = config.instances
        self._resolved: dict[str, list[str]] = {}
        self._content = config.origin and config.origin.content

    def start(self) -> None:
        """A KvbusError here is a fault in the config."""
        self._reconcile()
        for instance in self.instances.values():
            instance.start()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_dns())
            tasks.create_task(self._follow_file())

    def close(self) -> None:
        while self.instances:
            self.instances.popitem()[1].close()

    async def _follow_file(self) -> None:
        origin, seen = self._config.origin, self._content
        while origin:
            await asyncio.sleep(_STEP)
            content, before = _read(origin.path), seen
            seen = content
            # An editor may be half way through saving, so the file must read the same twice.
            if content == before != self._content:
                self._content = content
                try:
                    self._adopt(origin.reload())
                except Exception as error:  # no edit may stop the bridge
                    problem = error if isinstance(error, KvbusError) else f"{origin.path}: {error!r}"
                    log.warning("%s. The config from before this edit stays in force", problem)

    def _adopt(self, config: BridgeConfig) -> None:
        log.info("the config has changed")
        if replace(config, instances=self._config.instances) != self._config:
            log.warning("only its workers change while the bridge runs; restart it for the rest")
        self._entries = config.instances
        self._reconcile()

    async def _follow_dns(self) -> None:
        while True:
            hosts = list({entry.dns_name for entry in self._entries if entry.dns_name})
            answers = dict(zip(hosts, await asyncio.gather(*map(dns.resolve, hosts)), strict=True))
            resolved = {
                host: self._resolved.get(host, []) if ips is None else ips for host, ips in answers.items()
            }
            if resolved != self._resolved:
                for host, ips in resolved.items():
                    if not ips and ips != self._resolved.get(host):
                        log.warning("%s has no address yet; its workers are added when it has", host)
                self._resolved = resolved
                self._reconcile()
            await asyncio.sleep(dns.INTERVAL if hosts else _STEP)

    def _reconcile(self) -> None:
        wanted = {config.name: config for config in self._expanded()}
        if len(wanted) > MOST_ENGINES:
            log.warning("a bridge follows %d engines at most; share the rest out to another", MOST_ENGINES)
            wanted = dict(list(wanted.items())[:MOST_ENGINES])
        for name, instance in list(self.instances.items()):
            if wanted.get(name) != instance.config:
                self.instances.pop(name).close(for_good=name not in wanted)
                log.info("%s: %s", name, "its settings changed" if name in wanted else "removed")
        for name in [name for name in wanted if name not in self.instances]:
            self.instances[name] = Instance(wanted[name], self._shared)

    def _expanded(self) -> Iterator[InstanceConfig]:
        for entry in self._entries:
            if entry.dns_name:
                yield from (at_address(entry, ip) for ip in self._resolved.get(entry.dns_name, ()))
            else:
                yield entry


def at_address(entry: InstanceConfig, ip: str) -> InstanceConfig:
    """The engine at one of an entry's addresses."""

    def moved(address: str) -> str:
        return dns.with_host(address, ip) if dns.host_of(address) == entry.dns_name else address

    sources = [replace(source, events=moved(source.events)) for source in entry.sources]
    sources = [
        replace(s, replay=moved(s.replay)) if isinstance(s, ZmqSource) and s.replay else s for s in sources
    ]
    unnamed = entry.name == addresses.host_and_port(where := entry.advertised_url or entry.sources[0].events)
    return replace(
        entry,
        name=addresses.host_and_port(moved(where)) if unnamed else f"{entry.name}@{ip}",
        url=entry.url and moved(entry.url),
        advertised_url=entry.advertised_url and moved(entry.advertised_url),
        sources=tuple(sources),
    )


def _read(path: Path) -> bytes | None:
    try:
        return settings.read_file(path)
    except KvbusError:
        return None
