"""Turns the way in which each leg ended into its worker's health, and says in the log why a worker is avoided."""

import logging
from collections.abc import Callable

from kvbus.base.throttle import Throttle
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.record import LegRecord
from kvbus.upstream.responses import OUTCOME_FOR_WORKER

log = logging.getLogger("kvbus")


class WorkerHealth:
    def __init__(self, fleet: Fleet, clock: Callable[[], float]) -> None:
        self._fleet = fleet
        self._clock = clock
        self._warnings = Throttle()

    def observe(self, leg: LegRecord) -> None:
        worker = leg.worker
        match leg.outcome:
            case "answered":
                self._fleet.record_success(worker)
            case "busy":
                self._fleet.record_busy(worker, self._clock())
            case "late":
                self._fleet.record_busy(worker, self._clock())
                self._warn(
                    f"{worker.name} did not take a prompt over while its prefill worker still kept it, so the request "
                    "is prefilled again; if this worker is only slow, give the prefill workers a longer lease"
                )
            case "unreachable":
                self._fleet.set_reachable(worker.url, False, self._clock())
                self._warn_of_failure(leg, leg.outcome)
            case "error" | "gateway_error" | "stalled" | "broke":
                self._fleet.record_failure(worker, self._clock())
                self._warn_of_failure(leg, OUTCOME_FOR_WORKER.get(leg.outcome, leg.outcome))
        if leg.hand_off == "not_offered":
            self._warn(
                f"{leg.prefill_worker} answered a prefill with no hand-off, so the decode worker computes the prompt "
                "again; start it with its engine's KV transfer on"
            )
        elif leg.hand_off == "may_read_late":
            self._warn(
                f"{worker.name} computes some prompts itself, as its release could read a hand-off's blocks after "
                "they were freed; upgrade the engines (docs/disaggregation.md)"
            )

    def _warn_of_failure(self, leg: LegRecord, outcome: str) -> None:
        self._warn(f"{leg.worker.name}: a request failed ({outcome}){leg.advice and f'; {leg.advice}'}")

    def _warn(self, text: str) -> None:
        if self._warnings.allows(text, self._clock()):
            log.warning("%s", text)
