"""Which workers a request may try, first and after a refusal, and how many retries the fleet can bear. No I/O."""

from collections.abc import Collection, Sequence

from kvbus.router.core.errors import Unavailable
from kvbus.router.core.fleet import FleetWorker, without_frozen

_MOST_TRIES_WHILE_UNHEALTHY = 2  # after so many engines, workers that are known to be unhealthy are not tried
_REFUSED, _UNUSABLE = "has refused the request or is busy", "is drained, asleep or unreachable"
_FULL_BUDGET = 10.0
_EARNED_BY_A_REQUEST = 0.1
_EARNED_IN_A_SECOND = 1.0


class RetryBudget:
    """Keeps retries that are refused as well to a tenth of all requests, and one a second.

    A retry that a worker accepts is free: it is work that the fleet had room for, and cannot feed a storm.
    """

    def __init__(self) -> None:
        self._balance, self._as_of = _FULL_BUDGET, 0.0

    def note_request(self) -> None:
        self._balance = min(self._balance + _EARNED_BY_A_REQUEST, _FULL_BUDGET)

    def note_wasted_retry(self) -> None:
        # Retries that were already in flight can overdraw it. The floor lets it recover in seconds.
        self._balance = max(self._balance - 1, -_FULL_BUDGET)

    def allows(self, now: float) -> bool:
        self._balance = min(self._balance + _EARNED_IN_A_SECOND * (now - self._as_of), _FULL_BUDGET)
        self._as_of = now
        return self._balance >= 1


def workers_to_try(
    workers: Sequence[FleetWorker], tried: Collection[str], now: float, *, was_refused: bool
) -> Sequence[FleetWorker]:
    """The best of the `workers` whose engine's URL has not been `tried`. Raises Unavailable if there is none.

    Busy and unhealthy workers are a last resort, since what is known of them may be out of date. They are
    none for a request that an engine has refused, because that refusal is an answer for the client.
    """
    healthy = without_frozen([worker for worker in workers if worker.healthy])
    untried = [worker for worker in healthy if worker.description.url not in tried] if tried else healthy
    if free := [worker for worker in untried if worker.busy_until <= now]:
        return free
    if not untried and len(tried) < _MOST_TRIES_WHILE_UNHEALTHY:
        untried = [worker for worker in workers if worker.description.url not in tried]
    if was_refused or not untried:
        raise Unavailable(
            f"every worker for this model {_REFUSED if was_refused else _UNUSABLE}; see GET /workers"
        )
    return untried
