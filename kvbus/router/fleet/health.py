"""Tells a bad worker from a bad request. It does no I/O and is given the time.

Failures alone prove nothing, as one client's bad requests fail on any worker. So there are two steps:

- A worker *yields* to the others while it fails more often in a row than their own failures would explain. That keeps
  its lack of load from winning it traffic, and costs little if it is innocent.
- A worker *rests*, and so is not healthy, only on proof: it has failed the router's own request, or several that
  another worker then answered.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from kvbus.upstream.responses import Outcome

_MOST_FAILURES = 3  # in a row, after which it yields and is probed, or rests if they are proven
_REMEMBERED = 16  # outcomes, from which its share of failures is taken
_LEAST_BAD_SHARE = 0.2  # of requests that are assumed to be bad, even if no other worker has seen one
# It yields for this long, divided by the chance that bad requests alone would fail so often in a row.
_YIELD_SECONDS = 0.004
_LONGEST_YIELD = 30.0
_REST_SECONDS = 5.0  # before each probe of a resting worker


@dataclass(slots=True)
class Health:
    """What one worker's answers have shown of it, in its engine's present life.

    Attributes:
        answers: How many requests it has answered. Evidence from before the latest is out of date.
        answering: How many it is giving output for now.
        last_failure: How its latest failed request ended.
        probe_at: When the router should next try a request of its own, if at all.
    """

    answers: int = 0
    answering: int = 0
    last_failure: Outcome | None = None
    yields_until: float = 0.0
    is_resting: bool = False
    probe_at: float | None = None
    _failures: int = 0  # in a row
    _proven_failures: int = 0
    _has_failed_a_probe: bool = False
    _recent: deque[bool] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))  # True for a failure

    @property
    def failed_share(self) -> float:
        """Of its latest requests."""
        return sum(self._recent) / max(len(self._recent), _MOST_FAILURES)

    def record_answer(self) -> None:
        self.answers += 1
        self._recent.append(False)
        self._clear()

    def record_failure(
        self, outcome: Outcome, now: float, peers: Iterable["Health"], *, had_output: bool
    ) -> None:
        """`peers` are the other workers that could have had the request."""
        self._recent.append(True)
        if outcome != "busy":
            self.last_failure = outcome
        # Requests that were sent together fail together, which says no more than that one did.
        if now < self.yields_until:
            return
        self._failures += 1
        if self._failures < _MOST_FAILURES:
            return
        if outcome not in ("busy", "rejected") and self.probe_at is None:
            self.probe_at = now
        if had_output or not self.answering:  # otherwise it has just shown that it can begin other requests
            self.yields_until = now + self._seconds_to_yield(peers)

    def record_proof(self, now: float) -> None:
        """Another worker has answered a request that this one failed."""
        self._proven_failures += 1
        if self._proven_failures >= _MOST_FAILURES and not self.is_resting:
            self._rest(now)

    def record_probe(self, now: float, *, passed: bool) -> None:
        if not passed:
            self._has_failed_a_probe = True
            self._rest(now)
        elif self._has_failed_a_probe:
            self._clear()
        else:
            # A probe may never have met its fault, so its failures stand until it answers a client.
            self.is_resting = False
            self.probe_at = None

    def _seconds_to_yield(self, peers: Iterable["Health"]) -> float:
        # A peer that fails everything may be broken too, and is no excuse.
        shares = [peer.failed_share for peer in peers if peer.failed_share < 1]
        if not shares:
            return 0.0
        bad_share = max(fmean(shares), _LEAST_BAD_SHARE)
        return _YIELD_SECONDS / max(bad_share**self._failures, _YIELD_SECONDS / _LONGEST_YIELD)

    def _rest(self, now: float) -> None:
        self.is_resting = True
        self.probe_at = now + _REST_SECONDS

    def _clear(self) -> None:
        self._failures = self._proven_failures = 0
        self.is_resting = self._has_failed_a_probe = False
        self.yields_until = 0.0
        self.probe_at = None
