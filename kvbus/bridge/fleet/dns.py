"""Fleet discovery from DNS: an entry with `follow_dns` stands for an engine at each address of its host."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.fleet.interfaces import FleetDiscovery, OnChange
from kvbus.bridge.sources import transport_of
from kvbus.net import addresses, dns
from kvbus.stream.messages import Pool

log = logging.getLogger("kvbus")

_IDLE_INTERVAL = 0.25  # seconds between checks for a first entry with `follow_dns`


class DnsDiscovery:
    """Expands the entries that another discovery wants. Those without `follow_dns` pass through."""

    def __init__(self, entries: FleetDiscovery) -> None:
        self._entries = entries
        self._ips: dict[str, list[str]] = {}  # by DNS name

    def wanted(self) -> Sequence[InstanceConfig]:
        return [instance for entry in self._entries.wanted() for instance in self._expand(entry)]

    def pools(self) -> Sequence[Pool]:
        named = (entry for entry in self._entries.wanted() if entry.dns_name)
        return [
            Pool(f"dns:{entry.name}", {entry.model: entry.model} if entry.model else {}) for entry in named
        ]

    @property
    def complete(self) -> bool:
        return self._entries.complete  # a name with no address is a fleet with no engine yet

    def problems(self) -> Mapping[str, str]:
        unresolved = {
            entry.name: f"{entry.dns_name} has no address; check the name"
            for entry in self._entries.wanted()
            if not self._expand(entry)
        }
        return {**self._entries.problems(), **unresolved}

    async def watch(self, on_change: OnChange) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._entries.watch(on_change))
            while True:
                if await self.refresh():
                    on_change()
                await asyncio.sleep(dns.INTERVAL if self._ips else _IDLE_INTERVAL)

    async def refresh(self) -> bool:
        """Look every name up, and say whether an answer changed. If DNS fails, the last answer stands."""
        changed = await self._entries.refresh()
        hosts = list({entry.dns_name for entry in self._entries.wanted() if entry.dns_name})
        answers = await asyncio.gather(*map(dns.resolve, hosts))
        before = self._ips
        self._ips = {
            host: before.get(host, []) if ips is None else ips
            for host, ips in zip(hosts, answers, strict=True)
        }
        for host, ips in self._ips.items():
            if not ips and ips != before.get(host):
                log.warning("%s has no address yet; its workers will be added once it has one", host)
        return changed or self._ips != before

    def _expand(self, entry: InstanceConfig) -> list[InstanceConfig]:
        """The instances that an entry stands for, as of the last `refresh`."""
        if not entry.dns_name:
            return [entry]
        return [_at_address(entry, ip) for ip in self._ips.get(entry.dns_name, ())]


def _at_address(entry: InstanceConfig, ip: str) -> InstanceConfig:
    def with_ip(address: str) -> str:
        return dns.with_host(address, ip) if dns.host_of(address) == entry.dns_name else address

    main_address = entry.advertised_url or entry.sources[0].events
    has_default_name = entry.name == addresses.host_and_port(main_address)
    return replace(
        entry,
        name=addresses.host_and_port(with_ip(main_address)) if has_default_name else f"{entry.name}@{ip}",
        url=entry.url and with_ip(entry.url),
        advertised_url=entry.advertised_url and with_ip(entry.advertised_url),
        sources=tuple(transport_of(source).with_addresses(with_ip) for source in entry.sources),
        pool_name=f"dns:{entry.name}",
    )
