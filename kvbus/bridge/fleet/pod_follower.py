"""Keeps the Pods of one query up to date: it lists them, watches them, and lists again when it must."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import PodQuery
from kvbus.bridge.fleet.attached_objects import AttachedObjects
from kvbus.bridge.fleet.backoff import Backoff
from kvbus.bridge.fleet.kubernetes_objects import ATTACHED, PODS, POOLS, Object, pod_of, pool_of
from kvbus.bridge.fleet.pods import Pod, PodSet, Pool

if TYPE_CHECKING:
    from kvbus.bridge.fleet.kubernetes_api import KubernetesApi

log = logging.getLogger("kvbus")


class PodFollower:
    """If the API server fails, `pods` stays as it was, and the cause is logged once and kept in `problem`.

    Args:
        on_listing: Called when any of the Pods may have changed.
        on_pod: Called with the name of one Pod that has changed, and that Pod as it was.
        on_attached: Called when an object that names the pool has changed.
    """

    def __init__(
        self,
        query: PodQuery,
        on_listing: Callable[[], None] = lambda: None,
        on_pod: Callable[[str, Pod | None], None] = lambda *_: None,
        on_attached: Callable[[], None] = lambda: None,
    ) -> None:
        self.pods = PodSet()
        self.listed = False  # whether the API server has ever said which Pods there are
        self.problem = ""
        self.namespace = query.namespace  # the bridge's own is known once it has logged in
        self._query = query
        self._on_listing = on_listing
        self._on_pod = on_pod
        self._pool: Pool | None = Pool(query.selector, query.ports)
        self._pool_selectors = {"fieldSelector": f"metadata.name={query.pool}"}
        self._pool_version = self._pods_version = ""
        self._attached = [AttachedObjects(kind, query.pool, on_attached) for kind in ATTACHED if query.pool]

    @property
    def knows_attached(self) -> bool:
        """Whether each kind of object that may name the pool has been asked for."""
        return all(each.was_asked for each in self._attached)

    def attached(self, plural: str) -> list[Object]:
        """The objects of this kind that name the pool, oldest first, which is their order of precedence."""
        items = (
            item for each in self._attached if each.kind.plural == plural for item in each.by_name.values()
        )
        return sorted(
            items, key=lambda item: (item["metadata"].get("creationTimestamp", ""), item["metadata"]["name"])
        )

    async def list_once(self) -> None:
        try:
            async with aclosing(await self._connect()) as api:
                await self._list(api)
        except KvbusError as error:
            self.problem = str(error)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            started = time.monotonic()
            try:
                async with aclosing(await self._connect()) as api:
                    await self._list(api)
                    async with _running(each.run(api) for each in self._attached):
                        await self._follow(api)
            except KvbusError as error:
                self._report(str(error))
                await asyncio.sleep(backoff.after(time.monotonic() - started, error))

    async def _connect(self) -> "KubernetesApi":
        def connect() -> "KubernetesApi":
            from kvbus.bridge.fleet.kubernetes_api import KubernetesApi

            return KubernetesApi(self._query.namespace)

        # The import takes most of a second, for which the bridge must not stop.
        return await asyncio.to_thread(connect)

    async def _follow(self, api: "KubernetesApi") -> None:
        backoff = Backoff()
        while True:
            started = time.monotonic()
            await self._watch(api)
            await asyncio.sleep(backoff.after(time.monotonic() - started))
            await self._list(api)

    async def _list(self, api: "KubernetesApi") -> None:
        self.namespace = api.namespace
        if self._query.pool:
            pools: list[Pool] = []
            self._pool_version = await api.list(
                POOLS, self._pool_selectors, lambda item: pools.append(pool_of(item))
            )
            self._pool = next(iter(pools), None)
        if self._pool:
            pods: list[Pod] = []
            selectors = {"labelSelector": self._pool.selector}
            self._pods_version = await api.list(PODS, selectors, lambda item: pods.append(pod_of(item)))
            self.pods.replace(pods, self._pool.ports)
            if self.problem or not self.listed:
                log.info("%s: listed %d Pods in the namespace %s", self._query, len(pods), api.namespace)
            self.problem = ""
        else:
            self.pods.replace((), ())
            self._report(
                f"there is no InferencePool {self._query.pool!r} in the namespace {api.namespace}; create it, or "
                "check `pool` and `namespace`"
            )
        self.listed = True
        self._on_listing()

    async def _watch(self, api: "KubernetesApi") -> None:
        """Return when the last listing is of no more use: the pool has changed, or a watch has expired."""
        pool_changed = asyncio.Event()

        def on_pod(item: Object, deleted: bool) -> None:
            pod = pod_of(item)
            before = self.pods.get(pod.name)
            self.pods.update(pod, deleted=deleted)
            self._on_pod(pod.name, before)

        def on_pool(item: Object, deleted: bool) -> None:
            if deleted or pool_of(item) != self._pool:  # gateways also write to its status
                pool_changed.set()

        waits: list[Coroutine[Any, Any, object]] = [pool_changed.wait()]
        if self._pool:
            waits.append(api.watch(PODS, {"labelSelector": self._pool.selector}, self._pods_version, on_pod))
        if self._query.pool:
            waits.append(api.watch(POOLS, self._pool_selectors, self._pool_version, on_pool))
        async with _running(waits) as tasks:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s: %s", self._query, problem)
        self.problem = problem


@asynccontextmanager
async def _running(work: Iterable[Coroutine[Any, Any, object]]) -> AsyncIterator[list[asyncio.Task[object]]]:
    """Unlike a task group, this cancels its tasks when the block ends, and wraps no exception."""
    tasks = list(map(asyncio.create_task, work))
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
