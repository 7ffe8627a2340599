"""Keeps the Pods of one query up to date: it lists them, watches them, and lists again when it must."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import PodQuery
from kvbus.bridge.fleet.pods import Pod, PodSet, Pool

if TYPE_CHECKING:
    from kvbus.bridge.fleet.kubernetes_api import KubernetesApi

log = logging.getLogger("kvbus")

# Seconds before the next listing. The pause doubles while the API server keeps failing.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


class PodFollower:
    """If the API server fails, `pods` stays as it was, and the cause is logged once and kept in `problem`."""

    def __init__(self, query: PodQuery, on_change: Callable[[], None] = lambda: None) -> None:
        self.pods = PodSet()
        self.listed = False  # whether the API server has ever said which Pods there are
        self.problem = ""
        self._query, self._on_change = query, on_change
        self._pool: Pool | None = Pool(query.selector, query.ports)
        self._pool_version = self._pods_version = ""

    async def list_once(self) -> None:
        try:
            async with aclosing(await self._connect()) as api:
                await self._list(api)
        except KvbusError as error:
            self.problem = str(error)

    async def run(self) -> None:
        pause, clock = _SHORTEST_PAUSE, asyncio.get_running_loop().time
        while True:
            started = clock()
            try:
                async with aclosing(await self._connect()) as api:
                    while True:
                        await self._list(api)
                        await self._watch(api)
                        await asyncio.sleep(_SHORTEST_PAUSE)
            except KvbusError as error:
                self._report(str(error))
            # After a long time without a failure, this is a new one and not the last one going on.
            is_new = clock() - started > 4 * _LONGEST_PAUSE
            pause = _SHORTEST_PAUSE if is_new else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _connect(self) -> "KubernetesApi":
        def connect() -> "KubernetesApi":
            from kvbus.bridge.fleet.kubernetes_api import KubernetesApi

            return KubernetesApi(self._query.namespace)

        # The import takes most of a second, for which the bridge must not stop.
        return await asyncio.to_thread(connect)

    async def _list(self, api: "KubernetesApi") -> None:
        if name := self._query.pool:
            self._pool, self._pool_version = await api.find_pool(name)
        if self._pool:
            pods, self._pods_version = await api.list_pods(self._pool.selector)
            self.pods.replace(pods, self._pool.ports)
            if self.problem or not self.listed:
                log.info("%s: listed %d Pods in the namespace %s", self._query, len(pods), api.namespace)
            self.problem = ""
        else:
            self.pods.replace((), ())
            self._report(
                f"there is no InferencePool {name!r} in the namespace {api.namespace}; create it, or check "
                "`pool` and `namespace`"
            )
        self.listed = True
        self._on_change()

    async def _watch(self, api: "KubernetesApi") -> None:
        """Return when the last listing is of no more use: the pool has changed, or a watch has expired."""
        pool_changed = asyncio.Event()

        def on_pod(pod: Pod, deleted: bool) -> None:
            self.pods.update(pod, deleted=deleted)
            self._on_change()

        def on_pool(pool: Pool | None) -> None:
            if pool != self._pool:  # gateways also write to its status
                pool_changed.set()

        tasks: list[asyncio.Task[object]] = [asyncio.create_task(pool_changed.wait())]
        if self._pool:
            tasks.append(asyncio.create_task(api.watch_pods(self._pool.selector, self._pods_version, on_pod)))
        if self._query.pool:
            tasks.append(asyncio.create_task(api.watch_pool(self._query.pool, self._pool_version, on_pool)))
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s: %s", self._query, problem)
        self.problem = problem
