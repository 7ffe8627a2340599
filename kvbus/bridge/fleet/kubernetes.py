"""Fleet discovery from Kubernetes: an entry with `pods` or `pool` stands for an engine at each port of each Pod."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from kvbus.bridge.config import InstanceConfig, PodQuery
from kvbus.bridge.fleet.interfaces import Changes, FleetDiscovery, OnChange
from kvbus.bridge.fleet.kubernetes_objects import OBJECTIVES, REWRITES, priorities_of, rewrites_of
from kvbus.bridge.fleet.pod_follower import PodFollower
from kvbus.bridge.fleet.pods import Pod, PodEngine
from kvbus.bridge.sources import transport_of
from kvbus.net import addresses, dns
from kvbus.stream.messages import Pool


class KubernetesDiscovery:
    """Expands the entries that another discovery wants. Those without `pods` or `pool` pass through."""

    def __init__(self, entries: FleetDiscovery) -> None:
        self._entries = entries
        self._followers: dict[PodQuery, PodFollower] = {}
        self._tables: list[InstanceConfig] = []  # the entries with `pods` or `pool`, while it watches

    def wanted(self) -> Sequence[InstanceConfig]:
        return [instance for entry in self._entries.wanted() for instance in self._expand(entry)]

    def pools(self) -> Sequence[Pool]:
        found = list(self._entries.pools())
        for entry in self._tables:
            follower = self._follower_of(entry)
            # Until then, pickers keep the rules that they had from before this bridge started.
            if follower.listed and follower.knows_attached:
                pool = Pool(
                    name=_pool_name(entry, follower),
                    models={entry.model: entry.model} if entry.model else {},
                    rewrites=rewrites_of(follower.attached(REWRITES)),
                    objectives=priorities_of(follower.attached(OBJECTIVES)),
                )
                found.append(pool)
        return found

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

    async def watch(self, on_change: OnChange) -> None:
        running: dict[PodQuery, asyncio.Task[None]] = {}

        def follow_entries() -> None:
            self._tables = [entry for entry in self._entries.wanted() if entry.pods]
            queries = self._queries()
            for query in running.keys() - queries:
                running.pop(query).cancel()
                del self._followers[query]
            for query in queries - running.keys():
                follower = self._followers[query] = PodFollower(
                    query, on_change, partial(on_pod, query), lambda: on_change({})
                )
                running[query] = tasks.create_task(follower.run())

        def on_pod(query: PodQuery, name: str, before: Pod | None) -> None:
            if changes := self._changes_of_pod(query, name, before):
                on_change(changes)

        def on_new_entries(_: Changes | None = None) -> None:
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
        if not follower:
            return []
        return [
            _in_pod(entry, follower, each) for each in follower.pods.engines(entry.role_label, entry.role)
        ]

    def _follower_of(self, entry: InstanceConfig) -> PodFollower:
        assert entry.pods
        return self._followers[entry.pods]

    def _changes_of_pod(self, query: PodQuery, name: str, before: Pod | None) -> Changes:
        def instances(entry: InstanceConfig, pod: Pod | None) -> list[InstanceConfig]:
            follower = self._follower_of(entry)
            engines = follower.pods.engines_in(pod, entry.role_label, entry.role)
            return [_in_pod(entry, follower, each) for each in engines]

        # A Pod that is relabelled moves between tables, and their events come in either order.
        old = {
            each.name: None
            for entry in self._tables
            if entry.pods == query
            for each in instances(entry, before)
        }
        new = (
            each
            for entry in self._tables
            for each in instances(entry, self._follower_of(entry).pods.get(name))
        )
        return {**old, **{each.name: each for each in new}}


def _pool_name(entry: InstanceConfig, follower: PodFollower) -> str:
    return f"{follower.namespace}/{entry.name}"


def _in_pod(entry: InstanceConfig, follower: PodFollower, engine: PodEngine) -> InstanceConfig:
    query = entry.pods
    assert query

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
        pool_name=_pool_name(entry, follower),
        rank_in_pod=engine.position * len(entry.sources),
    )
