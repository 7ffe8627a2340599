"""A bridge's figures for Prometheus, read when it is scraped. No label comes from an event."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.base.terms import LIVE, Accuracy
from kvbus.bridge.engines.instance import Instance
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.plugin import Tier
from kvbus.stream.messages import Heartbeat

_PREFIX = "kvbus_bridge_"

# By their keys in a heartbeat's counters.
_COUNTERS = {
    "batches": "Batches of events applied.",
    "gaps": "Gaps in the engine's numbering, whether or not its replay socket filled them.",
    "losses": "Times that the worker's blocks were dropped, as events were lost.",
    "undecodable": "Messages that the plugin could not decode or apply.",
    "skipped": "Events that were passed over.",
    "orphans": "Stores that came with an unknown parent.",
    "forgotten": "Blocks that were forgotten to stay within bounds.",
    "resets": "Resets by an operator.",
}
# Each has the metric's name, a divisor that gives its unit, and its help.
_GAUGES = {
    "held": ("held_blocks", 1, "Blocks that the engine holds."),
    "names": ("named_blocks", 1, "Blocks whose prefix the bridge knows, held or not."),
    "unplaced": ("unplaced_blocks", 1, "Blocks whose parent or tokens were never announced."),
    "unscoped": ("unscoped_blocks", 1, "Blocks of an unknown adapter or salt."),
    "idle_ms": ("idle_seconds", 1000, "Time since the worker's last batch."),
    "lag_ms": ("lag_seconds", 1000, "How far the bridge is behind the engine."),
}


class BridgeMetrics(Collector):
    def __init__(self, workers: Mapping[str, BridgeWorker], instances: Mapping[str, Instance]) -> None:
        self._workers, self._instances = workers, instances

    def collect(self) -> Iterator[Metric]:
        # Prometheus keeps the label `instance` for itself.
        up = _gauge("engine_up", "Whether the engine has been found, with its events on.", "name")
        for name, instance in self._instances.items():
            up.add_metric([name], bool(instance.feeds) and not instance.problem)
        yield up
        heartbeats = [worker.heartbeat(0) for worker in self._workers.values()]
        yield from _from_descriptions(heartbeats)
        yield from _from_counters(heartbeats)


def _from_descriptions(heartbeats: list[Heartbeat]) -> Iterator[Metric]:
    info = _gauge("worker_info", "Always 1.", "worker", "engine", "model")
    live = _gauge("worker_live", "Whether the worker can match.", "worker")
    accuracy = _gauge("worker_accuracy", "1 for the worker's accuracy.", "worker", "accuracy")
    for heartbeat in heartbeats:
        described = heartbeat.description
        info.add_metric([heartbeat.worker, described.engine, described.model], 1)
        live.add_metric([heartbeat.worker], described.state == LIVE)
        for each in get_args(Accuracy):
            accuracy.add_metric([heartbeat.worker, each], described.accuracy == each)
    yield from (info, live, accuracy)


def _from_counters(heartbeats: list[Heartbeat]) -> Iterator[Metric]:
    blocks = _gauge("blocks", "Blocks at which a prompt can resume, by their fastest tier.", "worker", "tier")
    for heartbeat in heartbeats:
        for tier in (tier.name.lower() for tier in Tier):
            blocks.add_metric([heartbeat.worker, tier], heartbeat.counters[tier])
    yield blocks
    for key, about in _COUNTERS.items():
        counter = CounterMetricFamily(_PREFIX + key, about, labels=["worker"])
        for heartbeat in heartbeats:
            counter.add_metric([heartbeat.worker], heartbeat.counters[key])
        yield counter
    for key, (name, per_unit, about) in _GAUGES.items():
        gauge = _gauge(name, about, "worker")
        for heartbeat in heartbeats:
            gauge.add_metric([heartbeat.worker], heartbeat.counters[key] / per_unit)
        yield gauge


def _gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, about, labels=labels)
