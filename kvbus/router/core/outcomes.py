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
    "rejected",  # the engine answered that the request is wrong
    "not_found",  # the engine answered that it has no such model or route
    "busy",  # the engine answered that it has no room
    "gateway_error",  # a proxy before the engine answered that it could not reach it
    "error",  # the engine answered that it had failed
    "unreachable",  # no connection could be made, so the engine certainly does not have the request
    "stalled",  # the engine was silent for too long
    "broke",  # the engine hung up
    "abandoned",  # the client left, or stopped reading
    "late",  # a decode worker did not take its request while the prefill worker still kept the blocks
]

_LABELS: dict[Outcome, Outcome] = {"rejected": "answered", "not_found": "answered", "gateway_error": "error"}
_BY_STATUS: dict[int, Outcome] = {
    404: "not_found",
    429: "busy",
    501: "rejected",  # it says only that this engine lacks the route
    502: "gateway_error",
    503: "busy",
}


def outcome_of(status: int) -> Outcome:
    """How a request ended, if the whole of a response with this status arrived."""
    return _BY_STATUS.get(status) or ("answered" if status < 400 else "rejected" if status < 500 else "error")


class OutcomeRecorder:
    """Takes note of each ended request, so that a failing worker is avoided and an operator can see why."""

    def __init__(self, fleet: Fleet, metrics: RouterMetrics, clock: Callable[[], float]) -> None:
        self._fleet, self.metrics, self._clock = fleet, metrics, clock
        self._warnings = Throttle()

    def record(self, worker: FleetWorker, outcome: Outcome, advice: str) -> None:
        label = _LABELS.get(outcome, outcome)
        self.metrics.count(self.metrics.proxied, worker.name, label)
        if outcome == "answered":
            self._fleet.record_success(worker)
        elif outcome in ("busy", "late"):
            self._fleet.record_busy(worker, now := self._clock())
            if outcome == "late" and self._warnings.allows((worker.name, outcome), now):
                log.warning(
                    "%s did not take a prompt over while its prefill worker still kept it, so the request is "
                    "prefilled again; if this worker is only slow, give the prefill workers a longer lease",
                    worker.name,
                )
        elif label not in ("answered", "abandoned"):
            now = self._clock()
            if outcome == "unreachable":
                self._fleet.set_reachable(worker.url, False, now)
            else:
                self._fleet.record_failure(worker, now)
            if self._warnings.allows((worker.name, label), now):
                log.warning("%s: a request failed (%s)%s", worker.name, label, advice and f"; {advice}")

    def record_hand_off(self, decode: FleetWorker, prefill: str, result: str) -> None:
        """`prefill` is empty if the decode worker was sent the request alone."""
        if not prefill or prefill in self._fleet.workers:
            self.metrics.count(self.metrics.hand_offs, decode.name, prefill, result)

    def warn_of_no_hand_off(self, prefill: FleetWorker) -> None:
        if self._warnings.allows((prefill.name, "no_hand_off"), self._clock()):
            log.warning(
                "%s answered a prefill with no hand-off, so the decode worker computes the prompt again; "
                "start it with its engine's KV transfer on",
                prefill.name,
            )

    def record_hit(self, worker: FleetWorker, comparison: Comparison, reported: bool) -> None:
        metrics, name = self.metrics, worker.name
        for each in worker.hit_reports.settle(comparison, reported):
            metrics.count(metrics.compared, name, verdict := each.verdict)
            metrics.count(metrics.prompt, name, amount=each.prompt_tokens)
            metrics.count(metrics.predicted, name, amount=each.predicted)
            metrics.count(metrics.reported, name, amount=each.cached_tokens)
            if verdict != "agrees" and self._warnings.allows((name, verdict), self._clock()):
                described = worker.description
                why = each.explain(worker.state, described)
                log.warning("%s (%s, %s): %s", name, worker.state, described.accuracy, why)
