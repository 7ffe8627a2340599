"""Decides when an engine's reported hits have differed from the predictions often enough to cost the label."""

from collections import deque
from typing import NamedTuple

from kvbus.plugin import Errs
from kvbus.stream.messages import Verdict

_STEADY = 4  # open disputes. A router leaves out the races that it can see, and this allows for the others
_MOST_OPEN = 8
# The agreements on requests of the same kind that close a dispute. A hit that is too low comes from blocks that
# kvbus does not know of, so most requests that look the same have none, and prove less.
_ALIKE_TO_CLOSE: dict[Errs, int] = {"high": 20, "low": 100}
_ANY_TO_CLOSE = 1000  # agreements of any kind, so that rare races never add up
_MOST_PATIENCE = 32


class _Dispute(NamedTuple):
    verdict: Verdict | None  # None for one from before the bridge restarted
    alike_before: int  # this and the next count the agreements that preceded it
    any_before: int


class Disputes:
    """One worker's wrong predictions in one direction that later agreement has not yet outweighed.

    Attributes:
        is_steady: True from when several are open at once until none is.
    """

    def __init__(self, errs: Errs, *, is_steady: bool = False) -> None:
        self.is_steady = is_steady
        self._errs = errs
        self._open = deque([_Dispute(None, 0, 0)] if is_steady else [], maxlen=_MOST_OPEN)
        self._alike_agreements = 0
        self._agreements = 0
        self._patience = (
            1  # doubles whenever the label comes back, so that a rare rule cannot make it flicker
        )

    def disagree(self, verdict: Verdict) -> None:
        self._open.append(_Dispute(verdict, self._alike_agreements, self._agreements))
        self.is_steady |= len(self._open) >= _STEADY

    def agree(self, verdict: Verdict) -> None:
        if not self._open:
            return
        self._agreements += 1
        self._alike_agreements += self._is_alike(verdict)
        while self._open and self._is_outweighed(self._open[0]):
            self._open.popleft()
        if self.is_steady and not self._open:
            self.is_steady = False
            self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def _is_outweighed(self, dispute: _Dispute) -> bool:
        patience = self._patience if self.is_steady else 1
        return (
            self._alike_agreements - dispute.alike_before >= patience * _ALIKE_TO_CLOSE[self._errs]
            or self._agreements - dispute.any_before >= patience * _ANY_TO_CLOSE
        )

    def _is_alike(self, agreed: Verdict) -> bool:
        """Whether the rule behind the open disputes, whatever it is, would probably have changed this hit too."""
        disputed = [each.verdict for each in self._open if each.verdict]
        if not disputed:
            return False
        if self._errs == "low":
            return _uncached(agreed) >= min(each.reported - each.predicted for each in disputed)
        # The known rules spare long hits, hits from other tiers, or prompts that go on well past their hit.
        return (
            0 < agreed.predicted <= 1.25 * max(each.predicted for each in disputed)
            and agreed.tier in {each.tier for each in disputed}
            and _uncached(agreed) <= 2 * max(map(_uncached, disputed))
        )


def _uncached(verdict: Verdict) -> int:
    return verdict.prompt_tokens - verdict.predicted
