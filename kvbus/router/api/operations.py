"""The routes for those who run the router."""

from collections.abc import Iterable
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvbus.router import wire
from kvbus.router.dispatch import Dispatcher
from kvbus.router.fleet import Member
from kvbus.router.metrics import Metrics
from kvbus.router.shapes import Drain, Load, Status, Worker
from kvbus.router.watch import Watch
from kvbus.router.wire import Refusal, Route

OPEN_PATHS = ("/health", "/ready")  # they need no token


class Operations:
    def __init__(self, watch: Watch, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._watch, self._dispatcher, self._metrics = watch, dispatcher, metrics
        self.routes = [
            Route("GET", "/workers", self.workers, gives=dict[str, Worker]),
            Route("POST", "/drain", self.drain, Drain, dict[str, Worker]),
            Route("GET", "/health", self.health, gives=Status),
            Route("GET", "/ready", self.ready, gives=Status),
            Route("GET", "/metrics", self.metrics),
        ]

    async def workers(self, request: web.Request) -> web.Response:
        """Every worker's status and load, by name."""
        self._watch.sync()
        return self._listing(self._watch.fleet.members.values())

    async def drain(self, request: web.Request) -> web.Response:
        """Send a worker no new requests, or with `drained` false, send them again."""
        asked = await wire.read(request, Drain)
        self._watch.sync()
        return self._listing(self._dispatcher.drain(asked.worker, asked.drained))

    async def health(self, request: web.Request) -> web.Response:
        """200 while the process runs."""
        return wire.answer(Status())

    async def ready(self, request: web.Request) -> web.Response:
        """200 once the first snapshots are loaded, while some worker is healthy and not drained."""
        self._watch.sync()
        if not self._watch.loaded:
            raise Refusal(503, "the index is not loaded yet; check the bridge and the bus address")
        if not any(member.healthy and not member.drained for member in self._watch.fleet.members.values()):
            raise Refusal(503, "no worker is usable; see GET /workers")
        return wire.answer(Status())

    async def metrics(self, request: web.Request) -> web.Response:
        """Prometheus text."""
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _listing(self, members: Iterable[Member]) -> web.Response:
        loads, statuses = self._dispatcher.selector.loads(monotonic()), self._watch.index.workers()
        listing = {}
        for member in members:
            fields: dict[str, Any] = msgspec.structs.asdict(member.description) | {
                "state": member.state,
                "healthy": member.healthy,
                "drained": member.drained,
                "load": msgspec.convert(loads[member.name], Load, from_attributes=True),
                "counters": statuses[member.name].counters if member.name in statuses else {},
            }
            listing[member.name] = Worker(**{name: fields[name] for name in Worker.__struct_fields__})
        return wire.answer(listing)
