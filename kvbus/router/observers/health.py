"""Turns the way in which each leg ended into its worker's health, and says in the log why a worker is avoided."""

import logging
from collections.abc import Callable

from kvbus.base.throttle import Throttle
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.record import LegRecord
from kvbus.upstream.responses import OUTCOME_FOR_WORKER, Outcome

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
                if leg.runs_model:
                    worker.health.record_answer()
                self._blame_earlier_tries(leg)
            case "rejected" | "unauthorized" | "not_found" if leg.is_comparable:
                self._record_failure(leg, leg.outcome)
            case "busy":
                self._fleet.record_busy(worker, self._clock())
                self._record_failure(leg, leg.outcome)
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
                self._record_failure(leg, leg.outcome)
                self._warn_of_failure(leg, OUTCOME_FOR_WORKER.get(leg.outcome, leg.outcome))
        if leg.hand_off == "not_offered":
            self._warn(
                f"{leg.prefill_worker} answered a prefill with no hand-off, so the decode worker computes the prompt "
                "again; start it with its engine's KV transfer on"
            )
        elif leg.hand_off == "may_read_late":
            self._warn(
                f"{worker.name} computes some prompts itself, as its release could read a hand-off's blocks after "
                "they were freed; upgrade the engines (docs/guides/disaggregation.md)"
            )

    def _record_failure(self, leg: LegRecord, outcome: Outcome) -> None:
        peers = (peer.health for peer in self._fleet.peers(leg.worker))
        leg.worker.health.record_failure(outcome, self._clock(), peers, had_output=leg.had_output)
        self._fleet.note_trouble(leg.worker, self._clock())

    def _blame_earlier_tries(self, leg: LegRecord) -> None:
        for worker, answers in leg.failed_before:
            health = worker.health
            # Another engine, or another release of this one, may have a route that it lacks.
            is_alike = worker.kind == leg.worker.kind and worker.role == leg.worker.role
            may_lack_route = health.last_failure == "not_found" and worker.release != leg.worker.release
            if is_alike and not may_lack_route and health.answers == answers:
                health.record_proof(self._clock())
                self._fleet.note_trouble(worker, self._clock())
                self._warn(
                    f"{worker.name} fails requests that other workers answer ({health.last_failure}); "
                    "check its key, its model and its log"
                )

    def _warn_of_failure(self, leg: LegRecord, outcome: str) -> None:
        self._warn(f"{leg.worker.name}: a request failed ({outcome}){leg.advice and f'; {leg.advice}'}")

    def _warn(self, text: str) -> None:
        if self._warnings.allows(text, self._clock()):
            log.warning("%s", text)
