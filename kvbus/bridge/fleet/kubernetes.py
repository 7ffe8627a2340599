"""Fleet discovery from Kubernetes: an entry with `pods` or `pool` stands for an engine at each port of each Pod."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from kvbus.bridge.config import InstanceConfig, PodQuery
from kvbus.bridge.fleet.interfaces import FleetDiscovery
from kvbus.bridge.fleet.pod_follower import PodFollower
from kvbus.bridge.fleet.pods import PodEngine
from kvbus.bridge.sources import transport_of
from kvbus.net import addresses, dns


class KubernetesDiscovery:
    """Expands the entries that another discovery wants. Those without `pods` or `pool` pass through."""

    def __init__(self, entries: FleetDiscovery) -> None:
        self._entries = entries
        self._followers: dict[PodQuery, PodFollower] = {}

    def wanted(self) -> Sequence[InstanceConfig]:
        return [instance for entry in self._entries.wanted() for instance in self._expand(entry)]

    @property
    def complete(self) -> bool:
        followers = map(self._followers.get, self._queries())
        return self._entries.complete and all(each and each.listed for each in followers)

    def problems(self) -> Mapping[str, str]:
        found = dict(self._entries.problems())
        for entry in self._entries.wanted():
            if entry.pods and (follower := self._followers.get(entry.pods)):
                if follower.problem:
                    found[entry.name] = follower.problem
                elif not self._expand(entry):
                    found[entry.name] = "none of its Pods is Ready; check the labels and the namespace"
        return found

    async def refresh(self) -> bool:
        before = self.wanted()
        await self._entries.refresh()
        self._followers = {query: PodFollower(query) for query in self._queries()}
        await asyncio.gather(*(follower.list_once() for follower in self._followers.values()))
        return self.wanted() != before

    async def watch(self, on_change: Callable[[], None]) -> None:
        running: dict[PodQuery, asyncio.Task[None]] = {}

        def follow_entries() -> None:
            queries = self._queries()
            for query in running.keys() - queries:
                running.pop(query).cancel()
                del self._followers[query]
            for query in queries - running.keys():
                follower = self._followers[query] = PodFollower(query, on_change)
                running[query] = tasks.create_task(follower.run())

        def on_new_entries() -> None:
            follow_entries()
            on_change()

        async with asyncio.TaskGroup() as tasks:
            follow_entries()
            await self._entries.watch(on_new_entries)

    def _queries(self) -> set[PodQuery]:
        return {entry.pods for entry in self._entries.wanted() if entry.pods}

    def _expand(self, entry: InstanceConfig) -> list[InstanceConfig]:
        if not entry.pods:
            return [entry]
        follower = self._followers.get(entry.pods)
        engines = follower.pods.engines(entry.role_label, entry.role) if follower else ()
        return [_in_pod(entry, entry.pods, engine) for engine in engines]


def _in_pod(entry: InstanceConfig, query: PodQuery, engine: PodEngine) -> InstanceConfig:
    def in_pod(address: str) -> str:
        address = dns.with_host(address, engine.ip)
        if address.startswith("tcp://"):
            # The engines of one Pod are data-parallel ranks, each of which adds its number to the port.
            return addresses.offset_port(address, engine.position * len(entry.sources))
        parts = urlsplit(address)
        host = parts.netloc.rpartition(":")[0] if parts.port else parts.netloc
        return parts._replace(netloc=f"{host}:{engine.port}").geturl()

    template = entry.url or ""
    pod = f"{engine.pod}.{query.namespace}" if query.namespace else engine.pod
    prefix = "" if entry.name == str(query) else f"{entry.name}@"
    return replace(
        entry,
        name=f"{prefix}{pod}:{engine.port}",
        url=in_pod(template),
        advertised_url=addresses.without_login(in_pod(template)),
        sources=tuple(transport_of(source).with_addresses(in_pod) for source in entry.sources),
        role=engine.role,
        drained=engine.drained,
        dns_name=dns.host_of(template) if template.startswith("https://") else None,
        pods=None,
        rank_in_pod=engine.position * len(entry.sources),
    )
