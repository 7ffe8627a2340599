"""Keeps the objects of one optional kind that name an InferencePool up to date, such as its model rewrites."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvbus.base.errors import KvbusError
from kvbus.bridge.fleet.backoff import Backoff
from kvbus.bridge.fleet.kubernetes_objects import Kind, Object, is_attached_to

if TYPE_CHECKING:
    from kvbus.bridge.fleet.kubernetes_api import KubernetesApi

log = logging.getLogger("kvbus")

_MISSING_KIND_INTERVAL = 30.0  # seconds between checks of whether its CRD has been installed


class AttachedObjects:
    """A failure is logged once and leaves `by_name` as it was. It never keeps the pool's Pods from being followed."""

    def __init__(self, kind: Kind, pool: str, on_change: Callable[[], None]) -> None:
        self.kind = kind
        self.by_name: dict[str, Object] = {}
        self.was_asked = False  # whether the first listing has ended, in any way
        self._pool = pool
        self._on_change = on_change
        self._problem = ""

    async def run(self, api: "KubernetesApi") -> None:
        from kvbus.bridge.fleet.kubernetes_api import NoSuchKind

        backoff = Backoff()
        while True:
            started = time.monotonic()
            try:
                items: list[Object] = []
                version = await api.list(self.kind, {}, items.append)
                self._problem = ""
                self._replace(items)
                await api.watch(self.kind, {}, version, self._update)
                pause = backoff.after(time.monotonic() - started)
            except NoSuchKind:
                self._replace([])
                pause = _MISSING_KIND_INTERVAL
            except KvbusError as error:
                self._report(str(error))
                pause = backoff.after(time.monotonic() - started, error)
            await asyncio.sleep(pause)

    def _replace(self, items: list[Object]) -> None:
        self.by_name = {item["metadata"]["name"]: item for item in items if is_attached_to(self._pool, item)}
        self.was_asked = True
        self._on_change()

    def _update(self, item: Object, deleted: bool) -> None:
        name = item["metadata"]["name"]
        if is_attached_to(self._pool, item) and not deleted:
            self.by_name[name] = item
            self._on_change()
        elif self.by_name.pop(name, None):
            self._on_change()

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            log.warning(
                "pickers get no news of the %s of the pool %s: %s", self.kind.plural, self._pool, problem
            )
        self._problem = problem
        if not self.was_asked:
            self._replace([])
