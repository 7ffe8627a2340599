"""Counts the recent requests for models that have no worker, from which an autoscaler starts the first. No I/O."""

from collections import Counter, deque
from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.router.fleet.fleet import Fleet

_WINDOW = 60  # seconds; longer than a scrape and an autoscaler's poll together


class UnservedRequests(Collector):
    """A gauge, as Prometheus sees no increase in a counter whose first sample is that one request."""

    def __init__(self, fleet: Fleet, clock: Callable[[], float]) -> None:
        self._fleet = fleet
        self._clock = clock
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=_WINDOW)

    def note(self, model: str) -> None:
        second = int(self._clock())
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append((second, Counter()))
        self._seconds[-1][1][model] += 1

    def collect(self) -> Iterator[Metric]:
        oldest = self._clock() - _WINDOW
        recent = sum((counts for second, counts in self._seconds if second > oldest), Counter[str]())
        gauge = GaugeMetricFamily(
            "kvbus_router_unserved_requests",
            "Requests of the last minute that were refused because their model had no worker.",
            labels=("model",),
        )
        served = {worker.model for worker in self._fleet.workers.values()}
        for model in sorted({*served, *self._fleet.idle_names().values(), *recent}):
            gauge.add_metric((model,), recent[model])
        yield gauge
