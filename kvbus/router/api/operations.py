"""The routes for the operator: the workers, the report, draining, health and metrics."""

from collections.abc import Iterable
from typing import Any

import msgspec
from multidict import CIMultiDict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvbus.analytics.report import Report
from kvbus.http.server.messages import Response, json_response
from kvbus.router.api.shapes import Drain, Load, Status, Worker
from kvbus.router.core import RouterCore
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.server.routes import Call, Route, read_json


class OperationRoutes:
    def __init__(self, core: RouterCore) -> None:
        self._core = core
        self.routes = [
            Route("GET", "/workers", self.workers, gives=dict[str, Worker]),
            Route("GET", "/report", self.report, gives=Report),
            Route("POST", "/drain", self.drain, Drain, dict[str, Worker]),
            Route("GET", "/health", self.health, gives=Status, audience="anyone"),
            Route("GET", "/ready", self.ready, gives=Status, audience="anyone"),
            Route("GET", "/metrics", self.metrics, is_private=False),
        ]

    async def workers(self, call: Call) -> Response:
        """Every worker's status and load, by name."""
        return self._reports(self._core.tracker.current().workers.values())

    async def report(self, call: Call) -> Response:
        """What the cache has saved since the router started, why each other token missed, and the hit rate by size."""
        self._core.tracker.sync()
        return json_response(self._core.cache_report.report())

    async def drain(self, call: Call) -> Response:
        """Send a worker no new requests, or with `drained` false, send them again."""
        asked = read_json(call, Drain)
        workers = self._core.tracker.current().named(asked.worker)
        for worker in workers:
            self._core.fleet.set_drained(worker, asked.drained, self._core.settings.clock())
        return self._reports(workers)

    async def health(self, call: Call) -> Response:
        """200 while the process runs, and so does the thread that keeps its index up to date."""
        self._core.check_health()
        return json_response(Status())

    async def ready(self, call: Call) -> Response:
        """200 once the first snapshots are loaded, while a worker is usable and the router is not stopping."""
        self._core.check_ready()
        return json_response(Status())

    async def metrics(self, call: Call) -> Response:
        """The router's metrics, in Prometheus's text format."""
        text = generate_latest(self._core.metrics.registry)
        return Response(200, text, CIMultiDict({"Content-Type": CONTENT_TYPE_LATEST}))

    def _reports(self, workers: Iterable[FleetWorker]) -> Response:
        loads, statuses = self._core.dispatcher.loads(), self._core.index.workers()
        reports = {}
        for worker in workers:
            fields: dict[str, Any] = msgspec.structs.asdict(worker.description) | {
                "state": worker.state,
                "adapters": worker.adapters,
                "headers": worker.headers,
                "healthy": worker.healthy,
                "drained": worker.is_drained,
                "asleep": worker.asleep,
                "engine_load": worker.load and worker.load[0],
                "load": msgspec.convert(loads[worker.name], Load, from_attributes=True),
                "counters": statuses[worker.name].counters if worker.name in statuses else {},
            }
            reports[worker.name] = Worker(**{name: fields[name] for name in Worker.__struct_fields__})
        return json_response(reports)
