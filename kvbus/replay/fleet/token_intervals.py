"""The times between output tokens."""

from collections import Counter
from dataclasses import dataclass, field

from kvbus.replay.fleet.request import SimulatedRequest


@dataclass
class TokenIntervals:
    """A histogram of the times between output tokens, to a hundredth of a millisecond."""

    counts: Counter[int] = field(default_factory=Counter)
    total_ms: float = 0.0
    tokens: int = 0

    def record(self, requests: list[SimulatedRequest], passes: int, first_ms: float, last_ms: float) -> None:
        """Count the tokens of one step, and note their times in their requests."""
        for request in requests:
            if request.generated > passes:
                self._add(first_ms - request.last_token_ms, 1)
            else:
                request.first_token_ms = last_ms
            request.last_token_ms = last_ms
        if more := passes - 1:
            self._add((last_ms - first_ms) / more, more * len(requests))

    def _add(self, ms: float, times: int) -> None:
        self.counts[round(ms * 100)] += times
        self.total_ms += ms * times
        self.tokens += times
