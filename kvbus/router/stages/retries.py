"""Decides whether a request that has failed may be sent again, and how many retries the fleet can bear."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kvbus.http.errors import RequestError, Unavailable
from kvbus.router.context import RequestContext
from kvbus.router.eligibility.workers import Eligibility
from kvbus.router.fleet.listings import ModelListings
from kvbus.router.fleet.rank_headers import RankTrial
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.record import Failure
from kvbus.selection.dispatcher import Dispatcher

_FULL_BUDGET = 10.0
_EARNED_BY_A_REQUEST = 0.1
_EARNED_IN_A_SECOND = 1.0
_MOST_COMPARED = 2  # other workers that are sent a request whose key or model has been refused


class RetryBudget:
    """Keeps retries that are refused as well to a tenth of all requests, and one a second.

    A retry that a worker accepts is free: it is work that the fleet had room for, and cannot feed a storm.
    """

    def __init__(self) -> None:
        self._balance = _FULL_BUDGET
        self._requests = 0
        self._as_of = 0.0

    def earn(self, requests: int, now: float) -> None:
        """`requests` is how many there have been in all."""
        earned = _EARNED_BY_A_REQUEST * (requests - self._requests) + _EARNED_IN_A_SECOND * (
            now - self._as_of
        )
        self._balance = min(self._balance + earned, _FULL_BUDGET)
        self._requests = requests
        self._as_of = now

    def note_wasted_retry(self) -> None:
        # Retries that were already in flight can overdraw it. The floor lets it recover in seconds.
        self._balance = max(self._balance - 1, -_FULL_BUDGET)

    @property
    def allows_retry(self) -> bool:
        return self._balance >= 1


@dataclass(kw_only=True)
class Retries:
    """A request that is split gets new legs for both roles, as a hand-off's blocks may be freed by then."""

    eligibility: Eligibility
    listings: ModelListings
    dispatcher: Dispatcher
    clock: Callable[[], float]
    budget: RetryBudget = field(default_factory=RetryBudget)
    # For failures that may be the request's own fault, so that a bad client cannot use up the other budget.
    budget_to_compare: RetryBudget = field(default_factory=RetryBudget)
    sent: int = 0  # retries in all, whose bookings must not earn budget

    def try_other_rank_name(self, request: RequestContext, failed: FleetWorker) -> bool:
        """Return whether the worker has rejected the request, and may take it if its rank is named in another way."""
        if request.outcome != "rejected" or request.rank_trial or not failed.headers:
            return False
        request.rank_trial = RankTrial.begin(failed, request.body.dialect(failed.engine))
        return request.rank_trial.headers != failed.headers

    @asynccontextmanager
    async def attempt(self, request: RequestContext, failed: FleetWorker) -> AsyncIterator[None]:
        """Raise Unavailable unless the request may go to another worker. The block places it there."""
        if request.outcome == "late":
            request.late_hand_offs += 1
            yield
            return
        try:
            self._check_is_safe(request, failed)
        except Unavailable:
            if request.was_refused and _may_be_at_fault(request):
                self.budget_to_compare.note_wasted_retry()
            raise
        if request.outcome != "unreachable":  # a failed connect has cost no engine anything
            self._charge(request, self.budget_to_compare if _may_be_at_fault(request) else self.budget)
        if request.outcome == "not_found" and request.body.adapter:
            try:
                self.eligibility.workers(request)
            except RequestError:  # the adapter may have moved to a worker that is not yet known to have it
                await self.listings.refresh(request.headers)
        try:
            yield
        except RequestError:
            request.retries += ("no_worker",)
            raise
        self.sent += 1
        request.retries += ("sent",)

    def _check_is_safe(self, request: RequestContext, failed: FleetWorker) -> None:
        outcome = request.outcome
        request.tried_urls += (failed.url,)
        if outcome == "not_found" and not request.only_worker:
            self.listings.refresh_soon(request.headers)
        # In any other case the request may have run, or would fail anywhere, or may be what killed the engine.
        is_safe = outcome in ("unreachable", "busy", "gateway_error")
        if _may_be_at_fault(request):
            # The engine generated nothing. In case the request has killed it, only one more is put at risk.
            is_safe = len(request.failed_before) < (1 if outcome == "error" else _MOST_COMPARED)
        if is_safe and request.is_comparable and outcome not in ("unreachable", "busy"):
            request.failed_before += (Failure(failed, failed.health.answers),)
        if not (is_safe or (outcome == "not_found" and request.body.adapter)):
            raise Unavailable(f"the request ended as `{outcome}` on {failed.name}, so it is not sent again")
        if request.only_worker:
            raise Unavailable(f"only {failed.name} can serve this request, and it is {outcome}; try again")

    def _charge(self, request: RequestContext, budget: RetryBudget) -> None:
        budget.earn(self.dispatcher.bookings_made - self.sent, self.clock())
        if request.was_refused:
            budget.note_wasted_retry()
        request.was_refused = True
        if not budget.allows_retry:
            request.retries += ("over_budget",)
            raise Unavailable("too many retries have been refused; try again later")


def _may_be_at_fault(request: RequestContext) -> bool:
    """Whether only another worker's answer can tell if the request or its worker was wrong."""
    is_error_event = request.outcome == "error" and request.was_error_event
    return request.is_comparable and (is_error_event or request.outcome in ("unauthorized", "not_found"))
