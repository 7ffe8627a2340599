"""Turns the way in which a request ended into worker health, metrics and log lines."""

import logging
from collections.abc import Callable
from typing import Literal, TypeAlias

from kvbus.base.throttle import Throttle
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.hit_check import Comparison
from kvbus.router.core.metrics import RouterMetrics

log = logging.getLogger("kvbus")

Outcome: TypeAlias = Literal[
    "answered",  # the engine's whole response arrived
    "error",  # the engine answered that it had failed
    "unreachable",  # no connection could be made, so the engine certainly does not have the request
    "stalled",  # the engine was silent for too long
    "broke",  # the engine hung up
    "abandoned",  # the client left, or stopped reading
]


class OutcomeRecorder:
    """Takes note of each ended request, so that a failing worker is avoided and an operator can see why."""

    def __init__(self, fleet: Fleet, metrics: RouterMetrics, clock: Callable[[], float]) -> None:
        self._fleet, self._metrics, self._clock = fleet, metrics, clock
        self._warnings = Throttle()

    def record(self, worker: FleetWorker, url: str, outcome: Outcome, advice: str) -> None:
        self._metrics.count(self._metrics.proxied, worker.name, outcome)
        if outcome == "answered":
            worker.failures = 0
        elif outcome != "abandoned":
            now = self._clock()
            if outcome == "unreachable":
                self._fleet.set_reachable(url, False, now)
            else:
                self._fleet.record_failure(worker, now)
            if self._warnings.allows((worker.name, outcome), now):
                log.warning("%s: a request failed (%s)%s", worker.name, outcome, advice and f"; {advice}")

    def record_hit(self, worker: FleetWorker, comparison: Comparison) -> None:
        metrics, name, verdict = self._metrics, worker.name, comparison.verdict
        metrics.count(metrics.compared, name, verdict)
        metrics.count(metrics.prompt, name, amount=comparison.prompt_tokens)
        metrics.count(metrics.predicted, name, amount=comparison.predicted)
        metrics.count(metrics.reported, name, amount=comparison.cached_tokens)
        if verdict != "agrees" and self._warnings.allows((name, verdict), self._clock()):
            log.warning("%s (%s, %s): %s", name, worker.state, worker.description.accuracy, comparison)
