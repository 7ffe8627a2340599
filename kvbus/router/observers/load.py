"""The engines' own load as metrics, and how saturated each pool of workers is, for an autoscaler."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.base.terms import EngineLoad, Role
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.worker import FleetWorker
from kvbus.selection.dispatcher import Dispatcher

_WAITING_WHEN_SATURATED = 5  # requests for each worker

# By their fields in an EngineLoad.
_GAUGES = {
    "running": ("engine_running_requests", "Requests that the engine is computing."),
    "waiting": ("engine_waiting_requests", "Requests in the engine's own queue."),
    "kv_used": ("engine_kv_used_ratio", "The share of the KV cache that running requests use."),
    "capacity_tokens": ("engine_capacity_tokens", "The tokens that the KV cache holds."),
}


def saturation(loads: Sequence[EngineLoad | None], waiting_in_router: int) -> float:
    """The demand on some workers as a share of what they can take. Above 1, it grows with their queues.

    A worker that reports nothing is taken to be as busy as those that do.
    """
    reported = [max(load.kv_used or 0, load.waiting / _WAITING_WHEN_SATURATED) for load in loads if load]
    in_engines = sum(reported) / len(reported) if reported else 0.0
    return in_engines + waiting_in_router / _WAITING_WHEN_SATURATED / max(len(loads), 1)


class LoadMetrics(Collector):
    """Gauges that are read when it is scraped. A figure that an engine does not report has no series."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        workers = list(self._fleet.workers.values())
        for field, (name, about) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"kvbus_router_{name}", about, labels=("worker", "model"))
            for worker in workers:
                if worker.load and (value := getattr(worker.load[0], field)) is not None:
                    gauge.add_metric((worker.name, worker.model), value)
            yield gauge
        yield self._saturation(workers)

    def _saturation(self, workers: Sequence[FleetWorker]) -> Metric:
        pools: dict[tuple[str, Role], list[FleetWorker]] = defaultdict(list)
        for worker in workers:
            pools[worker.model, worker.role].append(worker)
        waiting = self._dispatcher.selector.turns.waiting_for_each_pool()
        gauge = GaugeMetricFamily(
            "kvbus_router_saturation",
            "Demand as a share of what the workers can take.",
            labels=("model", "role"),
        )
        for (model, role), pool in pools.items():
            loads = [worker.load[0] if worker.load else None for worker in pool if worker.is_usable]
            gauge.add_metric((model, role), saturation(loads, waiting[model, role]))
        return gauge
