"""The router's Prometheus metrics. A label holds only names that the fleet itself has given."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.router.core.dispatch import Dispatcher
from kvbus.router.core.tracking import FleetTracker

_PREFIX = "kvbus_router_"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5, 30, 120, 600)
_LATENCIES = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class RouterMetrics(Collector):
    """Counters that the router raises as it goes, and gauges that are read when it is scraped."""

    def __init__(self, tracker: FleetTracker, dispatcher: Dispatcher) -> None:
        self._tracker, self._dispatcher = tracker, dispatcher
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.seconds = Histogram(
            f"{_PREFIX}request_seconds",
            "Time to answer.",
            ("route", "status"),
            registry=self.registry,
            buckets=_SECONDS,
        )
        self.first_token_seconds = self._histogram(
            "first_token", "Time to the first part of a response's body.", "model", "streamed"
        )
        self.tokenize_seconds = self._histogram("tokenize", "Time to get a prompt's token ids.", "model")
        self.retries = self._counter(
            "retries", "Refused or undelivered requests, by what came next.", "result"
        )
        self.untokenized = self._counter("untokenized", "Requests routed by load only.", "engine", "reason")
        self.proxied = self._counter("proxied", "Requests sent to a worker, by outcome.", "worker", "outcome")
        self.hand_offs = self._counter(
            "hand_offs",
            "Tries on a decode worker, by what became of the hand-off.",
            "worker",
            "prefill_worker",
            "result",
        )
        self.compared = self._counter(
            "comparisons", "Predicted hits compared with the engine's report.", "worker", "verdict"
        )
        self.prompt = self._counter("prompt_tokens", "Prompt tokens in the compared requests.", "worker")
        self.predicted = self._counter(
            "predicted_tokens", "Cached tokens that the index predicted.", "worker"
        )
        self.reported = self._counter("reported_tokens", "Cached tokens that the engine reported.", "worker")
        self._series: dict[str, dict[tuple[Counter, tuple[str, ...]], Counter]] = {}  # by worker

    def count(self, counter: Counter, worker: str, *labels: str, amount: int = 1) -> None:
        """Raise one worker's series of a counter. The series is removed when the worker is forgotten."""
        if worker in self._tracker.fleet.workers:
            series = self._series.setdefault(worker, {})
            if (key := (counter, labels)) not in series:
                series[key] = counter.labels(worker, *labels)
            series[key].inc(amount)

    def forget(self, workers: Iterable[str]) -> None:
        for worker in workers:
            for counter, labels in self._series.pop(worker, ()):
                counter.remove(worker, *labels)
            for decode, series in self._series.items():
                for counter, labels in [
                    key for key in series if key[0] is self.hand_offs and key[1][0] == worker
                ]:
                    counter.remove(decode, *labels)
                    del series[counter, labels]

    def collect(self) -> Iterator[Metric]:
        selector, loads = self._dispatcher.selector, self._dispatcher.loads()
        yield GaugeMetricFamily(
            f"{_PREFIX}index_ready", "Whether the bus answers.", self._tracker.index.ready
        )
        yield GaugeMetricFamily(f"{_PREFIX}waiting", "Requests in the queue.", selector.waiting)
        yield CounterMetricFamily(f"{_PREFIX}expired", "Reservations never released.", selector.expired)
        usable = GaugeMetricFamily(
            f"{_PREFIX}worker_usable", "Healthy and not drained.", labels=("worker", "state", "accuracy")
        )
        for name, worker in self._tracker.fleet.workers.items():
            labels = name, worker.state, worker.description.accuracy
            usable.add_metric(labels, self._dispatcher.is_usable(worker))
        yield usable
        for field in ("requests", "prefill_tokens", "decode_tokens"):
            booked = GaugeMetricFamily(f"{_PREFIX}booked_{field}", "Reserved now.", labels=("worker",))
            for name, load in loads.items():
                booked.add_metric((name,), getattr(load, field))
            yield booked

    def _histogram(self, name: str, about: str, *labels: str) -> Callable[..., Histogram]:
        """Return the function that gives the series for some label values."""
        histogram = Histogram(
            f"{_PREFIX}{name}_seconds", about, labels, registry=self.registry, buckets=_LATENCIES
        )
        return cache(histogram.labels)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, about, labels, registry=self.registry)
