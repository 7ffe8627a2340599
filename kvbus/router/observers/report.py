"""Keeps the report of `GET /report`, and gives its totals as metrics."""

import time
from collections import Counter
from collections.abc import Iterator

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from kvbus.analytics.causes.account import Account
from kvbus.analytics.causes.history import BlockHistory
from kvbus.analytics.report import Report, WorkerLoad, WorkerState, WorkerTotals
from kvbus.analytics.tally import Tally
from kvbus.analytics.traced import FleetShape
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.record import RequestRecord
from kvbus.selection.dispatcher import Dispatcher

_BATCH = 64  # requests; one at a time, with the CPU's caches cold, adding them up takes several times as long


class CacheReport(Collector):
    def __init__(self, history: BlockHistory, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._history = history
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._tally = Tally(start=time.time())
        self._pending: list[tuple[Account, float, str, str | None, str | None]] = []

    def observe(self, record: RequestRecord) -> None:
        if record.account:
            worker = record.prefill_worker or record.worker
            self._pending.append(
                (record.account, time.time(), record.fleet_model or "", worker, record.tenant)
            )
            if len(self._pending) >= _BATCH:
                self._add_pending()
        if record.wait_reason:
            self._tally.add_wait(record.queue_seconds, record.wait_reason, record.tenant)

    def report(self) -> Report:
        self._add_pending()
        report = self._tally.report(end=time.time(), capacities=dict(self._history.capacities))
        report.queue.waiting = self._dispatcher.selector.waiting
        loads = self._dispatcher.loads()
        for name, worker in self._fleet.workers.items():
            report.workers.setdefault(name, WorkerTotals()).status = WorkerState(
                model=worker.model,
                role=worker.role,
                state=worker.state,
                accuracy=worker.description.accuracy,
                reasons=worker.description.reasons,
                healthy=worker.healthy,
                drained=worker.is_drained,
                asleep=worker.asleep,
                load=msgspec.convert(loads[name], WorkerLoad, from_attributes=True),
                engine_load=worker.load[0] if worker.load else None,
            )
        return report

    def fleet_shape(self) -> FleetShape:
        workers = [worker for worker in self._fleet.workers.values() if worker.takes_requests]
        roles = Counter(worker.role for worker in workers)
        block_sizes = Counter(filter(None, (worker.description.block_size for worker in workers)))
        lives = filter(None, (self._history.lives.get(worker.name) for worker in workers))
        capacities = [life.capacity_tokens for life in lives if life.capacity_tokens]
        return FleetShape(
            workers=roles["aggregated"],
            prefill_workers=roles["prefill"],
            decode_workers=roles["decode"],
            block_size=block_sizes.most_common(1)[0][0] if block_sizes else 0,
            cache_tokens=sum(capacities) // max(len(capacities), 1),
        )

    def collect(self) -> Iterator[Metric]:
        self._add_pending()
        cached = CounterMetricFamily(
            "kvbus_router_cached_tokens", "Prompt tokens that came from the cache.", labels=("model",)
        )
        missed = CounterMetricFamily(
            "kvbus_router_missed_tokens",
            "Prompt tokens that missed the cache, by cause.",
            labels=("model", "cause"),
        )
        counted = CounterMetricFamily(
            "kvbus_router_counted_requests",
            "Requests, by whether their hit is from `usage`, from the `prediction`, or from `none`.",
            labels=("model", "basis"),
        )
        for model, counts in self._tally.models.items():
            cached.add_metric((model,), counts.cached)
            for cause, tokens in counts.misses.items():
                missed.add_metric((model, cause), tokens)
            counted.add_metric((model, "usage"), counts.requests - counts.predicted)
            counted.add_metric((model, "prediction"), counts.predicted)
            counted.add_metric((model, "none"), counts.uncounted)
        yield from (cached, missed, counted)

    def _add_pending(self) -> None:
        for account, at, model, worker, tenant in self._pending:
            self._tally.add(account, at=at, model=model, worker=worker, tenant=tenant)
        self._pending.clear()
