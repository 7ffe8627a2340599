"""What the router counts. No label comes from a request."""

from collections.abc import Hashable, Iterable, Iterator
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.router.watch import Watch
from kvbus.selection import Selector

_PREFIX = "kvbus_router_"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5, 30, 120, 600)


class Throttle:
    """One warning a minute for each subject."""

    def __init__(self) -> None:
        self._said: dict[Hashable, float] = {}

    def due(self, subject: Hashable, now: float) -> bool:
        if now < self._said.get(subject, now):
            return False
        self._said = {each: until for each, until in self._said.items() if until > now} | {subject: now + 60}
        return True


class Metrics(Collector):
    def __init__(self, watch: Watch, selector: Selector) -> None:
        self._watch, self._selector = watch, selector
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
        self.untokenized = self._counter("untokenized", "Requests routed by load alone.", "engine", "reason")
        self.proxied = self._counter("proxied", "Attempts, by how they ended.", "worker", "outcome")
        self.compared = self._counter("comparisons", "Predictions against reports.", "worker", "verdict")
        self.prompt = self._counter("prompt_tokens", "In the requests compared.", "worker")
        self.predicted = self._counter("predicted_tokens", "Cached, by the index's word.", "worker")
        self.reported = self._counter("reported_tokens", "Cached, by the engine's word.", "worker")
        self._series: dict[str, set[tuple[Counter, tuple[str, ...]]]] = {}
        watch.on_sync.append(self._forget)

    def count(self, counter: Counter, worker: str, *labels: str, amount: int = 1) -> None:
        """In a series that ends when the worker is forgotten."""
        if worker in self._watch.fleet.members:
            self._series.setdefault(worker, set()).add((counter, labels))
            counter.labels(worker, *labels).inc(amount)

    def collect(self) -> Iterator[Metric]:
        members, selector = self._watch.fleet.members, self._selector
        yield GaugeMetricFamily(f"{_PREFIX}index_ready", "Whether the bus answers.", self._watch.index.ready)
        loads = selector.loads(monotonic())
        yield GaugeMetricFamily(f"{_PREFIX}waiting", "Requests in the queue.", selector.waiting)
        yield CounterMetricFamily(f"{_PREFIX}expired", "Reservations never released.", selector.expired)
        usable = GaugeMetricFamily(
            f"{_PREFIX}worker_usable", "Healthy and not drained.", labels=("worker", "state", "accuracy")
        )
        for name, member in members.items():
            labels = name, member.state, member.description.accuracy
            usable.add_metric(labels, member.healthy and not member.drained)
        yield usable
        for field in ("requests", "prefill_tokens", "decode_tokens"):
            booked = GaugeMetricFamily(f"{_PREFIX}booked_{field}", "Reserved now.", labels=("worker",))
            for name, load in loads.items():
                booked.add_metric((name,), getattr(load, field))
            yield booked

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, about, labels, registry=self.registry)

    def _forget(self, workers: Iterable[str]) -> None:
        for worker in workers:
            for counter, labels in self._series.pop(worker, ()):
                counter.remove(worker, *labels)
