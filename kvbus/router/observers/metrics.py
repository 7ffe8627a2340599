"""The router's Prometheus metrics. A label holds only names that the fleet itself has given."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.consumer.index import Index
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.record import LegRecord, RequestRecord
from kvbus.selection.dispatcher import Dispatcher
from kvbus.upstream.responses import OUTCOME_FOR_WORKER

_PREFIX = "kvbus_router_"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5, 30, 120, 600)
_LATENCIES = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
# A series for every pair of workers would grow with the square of the fleet.
_MOST_NAMED_PREFILL_WORKERS = 4
_MANY = "*"
_BOOKED = {
    "requests": "The requests that this router has in flight on the worker.",
    "prefill_tokens": "The tokens of this router's requests that the worker has still to prefill.",
    "decode_tokens": "The prompt tokens of this router's requests, with a shared prefix counted once.",
}


class RouterMetrics(Collector):
    """Counters that follow the records, and gauges that are read when it is scraped."""

    def __init__(self, index: Index, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._index = index
        self._fleet = fleet
        self._dispatcher = dispatcher
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.request_seconds = self._histogram(
            "request",
            "The time to answer. The status is 499 if the client left first.",
            "route",
            "status",
            buckets=_SECONDS,
        )
        self._first_token_seconds = self._histogram(
            "first_token",
            "The time to a response's first output, after any opening events.",
            "model",
            "streamed",
        )
        self._tokenize_seconds = self._histogram("tokenize", "Time to get a prompt's token ids.", "model")
        self._retries = self._counter(
            "retries",
            "Retries that were wanted. The result is `sent`, `no_worker` or `over_budget`.",
            "result",
        )
        self._untokenized = self._counter(
            "untokenized",
            "Requests routed with no tokens, by load and by their earlier turns. The reason is `no_route`, "
            "`timeout`, `failed`, `batch`, `unpredictable` or `plugin_error`.",
            "engine",
            "reason",
        )
        self._proxied = self._counter(
            "proxied",
            "Requests sent to a worker. The outcome is `answered`, `busy`, `error`, `unreachable`, `stalled`, "
            "`broke`, `late` or `abandoned`.",
            "worker",
            "outcome",
        )
        self._hand_offs = self._counter(
            "hand_offs",
            "Tries on a decode worker. With a prefill worker, which is `*` in a fleet of over four, the result is "
            "`done`, `late`, `failed`, `abandoned`, `not_offered` or `may_read_late`. With none, it is "
            "`cached`, `no_usable_pair`, `cannot_split` or `may_read_late`.",
            "worker",
            "prefill_worker",
            "result",
        )
        self.compared = self._counter(
            "comparisons",
            "Predicted hits compared with the engine's report. The verdict is `agrees`, `too_high` or `too_low`, "
            "or `template` if the engine's prompt had another length.",
            "worker",
            "verdict",
        )
        self.prompt = self._counter("prompt_tokens", "Prompt tokens in the compared requests.", "worker")
        self.predicted = self._counter(
            "predicted_tokens", "Cached tokens that the index predicted.", "worker"
        )
        self.reported = self._counter("reported_tokens", "Cached tokens that the engine reported.", "worker")
        self._series: dict[str, dict[tuple[Counter, tuple[str, ...]], Counter]] = {}  # by worker

    def observe(self, record: RequestRecord) -> None:
        self.request_seconds(record.route, record.status).observe(record.seconds)
        if record.tokenize_seconds is not None:
            self._tokenize_seconds(record.fleet_model).observe(record.tokenize_seconds)
        if record.fleet_model and record.first_token_seconds is not None:
            streamed = "true" if record.was_streamed else "false"
            self._first_token_seconds(record.fleet_model, streamed).observe(record.first_token_seconds)
        for engine, reason in record.untokenized:
            self._untokenized.labels(engine, reason).inc()
        for result in record.retries:
            self._retries.labels(result).inc()

    def observe_leg(self, leg: LegRecord) -> None:
        if leg.outcome:
            self.count(self._proxied, leg.worker.name, OUTCOME_FOR_WORKER.get(leg.outcome, leg.outcome))
        if leg.hand_off and (not leg.prefill_worker or leg.prefill_worker in self._fleet.workers):
            is_one_of_many = leg.prefill_worker and self._fleet.prefill_workers > _MOST_NAMED_PREFILL_WORKERS
            partner = _MANY if is_one_of_many else leg.prefill_worker or ""
            self.count(self._hand_offs, leg.worker.name, partner, leg.hand_off)

    def count(self, counter: Counter, worker: str, *labels: str, amount: int = 1) -> None:
        """Raise one worker's series of a counter. The series is removed once the worker has been forgotten."""
        if worker not in self._fleet.workers:
            return
        if worker not in self._series:
            if self._series.keys() - self._fleet.workers.keys():  # there may never be a scrape to remove them
                self._remove_departed()
            self._series[worker] = {}
        series = self._series[worker]
        if (key := (counter, labels)) not in series:
            series[key] = counter.labels(worker, *labels)
        series[key].inc(amount)

    def _remove_departed(self) -> None:
        known = self._fleet.workers
        for worker, series in list(self._series.items()):
            for counter, labels in list(series):
                lost_partner = (
                    counter is self._hand_offs and labels[0] not in ("", _MANY) and labels[0] not in known
                )
                if worker not in known or lost_partner:
                    counter.remove(worker, *labels)
                    del series[counter, labels]
            if worker not in known:
                del self._series[worker]

    def collect(self) -> Iterator[Metric]:
        self._remove_departed()
        selector, loads = self._dispatcher.selector, self._dispatcher.loads()
        yield GaugeMetricFamily(f"{_PREFIX}index_ready", "Whether the bus answers.", self._index.ready)
        yield GaugeMetricFamily(f"{_PREFIX}waiting", "Requests in the queue.", selector.waiting)
        yield CounterMetricFamily(f"{_PREFIX}expired", "Reservations never released.", selector.expired)
        usable = GaugeMetricFamily(
            f"{_PREFIX}worker_usable",
            "1 if the worker is healthy and not drained.",
            labels=("worker", "state", "accuracy"),
        )
        for name, worker in self._fleet.workers.items():
            labels = name, worker.state, worker.description.accuracy
            usable.add_metric(labels, worker.is_usable)
        yield usable
        for field, about in _BOOKED.items():
            booked = GaugeMetricFamily(f"{_PREFIX}booked_{field}", about, labels=("worker",))
            for name, load in loads.items():
                booked.add_metric((name,), getattr(load, field))
            yield booked

    def _histogram(
        self, name: str, about: str, *labels: str, buckets: Sequence[float] = _LATENCIES
    ) -> Callable[..., Histogram]:
        """Return the function that gives the series for some label values."""
        histogram = Histogram(
            f"{_PREFIX}{name}_seconds", about, labels, registry=self.registry, buckets=buckets
        )
        return cache(histogram.labels)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, about, labels, registry=self.registry)
