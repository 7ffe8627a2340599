"""The load that a selector has booked on each worker, and the prefixes that its requests share."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

from kvbus.selection.engine_limit import EngineLimit
from kvbus.selection.reports import OthersLoad
from kvbus.selection.speeds import Speeds
from kvbus.selection.terms import Settings
from kvbus.selection.working_set import WorkingSet

Hashes: TypeAlias = tuple[int, ...]

_MOST_NOT_BEGUN = 16  # requests with no first token, beyond which an engine is taken to have a queue


class PrefixCounter:
    """A multiset of prompts, each as its block hashes, that finds how much of a prompt others share.

    The prompts are kept sorted, so those that share the most with a given prompt are its neighbours.
    """

    def __init__(self, parent: "PrefixCounter | None" = None) -> None:
        self._sorted: list[Hashes] = []
        self._owners: list[str] = []
        self._parent = parent  # the whole fleet's counter, which gets every change too

    def add(self, hashes: Hashes, worker: str) -> None:
        at = bisect_left(self._sorted, hashes)
        self._sorted.insert(at, hashes)
        self._owners.insert(at, worker)
        if self._parent is not None:
            self._parent.add(hashes, worker)

    def remove(self, hashes: Hashes, worker: str) -> None:
        at = self._owners.index(worker, bisect_left(self._sorted, hashes))
        del self._sorted[at], self._owners[at]
        if self._parent is not None:
            self._parent.remove(hashes, worker)

    def nearest_workers(self, hashes: Hashes, count: int) -> list[str]:
        """Return workers among which are those of the `count` prompts that share the most with this one."""
        at = bisect_left(self._sorted, hashes)
        return self._owners[max(at - count, 0) : at + count]

    def shared(self, hashes: Hashes, prompts: int = 1) -> int:
        """Return the length of the longest prefix of `hashes` that at least this many prompts here have."""
        if len(self._sorted) < prompts or not hashes:
            return 0
        at = bisect_left(self._sorted, hashes)
        if at + prompts <= len(self._sorted) and self._sorted[at + prompts - 1][: len(hashes)] == hashes:
            return len(hashes)
        near = self._sorted[max(at - prompts, 0) : at + prompts]
        return sorted([_common_length(hashes, other) for other in near])[-prompts]

    def count(self, prefix: Hashes) -> int:
        """Return how many prompts here begin with this prefix."""
        return bisect_left(self._sorted, (*prefix[:-1], prefix[-1] + 1)) - bisect_left(self._sorted, prefix)

    def __len__(self) -> int:
        return len(self._sorted)


def _common_length(one: Hashes, other: Hashes) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:  # each hash covers its whole prefix, so bisection finds the first difference
        middle = (low + high) // 2
        if one[middle] == other[middle]:
            low = middle + 1
        else:
            high = middle
    return low


class WorkerBookings:
    """The requests that are reserved on one worker, and the load that they add up to.

    Attributes:
        requests: How many are in flight.
        decode_tokens: The tokens in their prompts, with a shared prefix counted once.
        guesses: The prompts sent here recently, which are assumed to be cached before any event says so.
        others: The load that others have sent.
        not_begun: How many of the requests have had no first token, and so may be in the engine's queue.
        speeds: Those of the worker's model.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        all_active: PrefixCounter,
        all_guesses: PrefixCounter,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self._on_change = on_change
        self.requests = 0
        self.decode_tokens = 0
        self.guesses = PrefixCounter(all_guesses)
        self.others = OthersLoad()
        self.not_begun = 0
        self.engine_limit = EngineLimit()
        self.working_set = WorkingSet()
        self.speeds = Speeds(settings)
        self._settings = settings
        self._active = PrefixCounter(all_active)
        self._hash_tokens = settings.hash_tokens
        self._prefills: OrderedDict[str, float] = OrderedDict()  # tokens left, oldest first
        self._prefill_tokens = 0.0
        self._as_of = 0.0

    def is_busy(self, now: float) -> bool:
        """Whether it has reached one of the operator's limits."""
        settings = self._settings
        return settings.has_limits and (
            self.requests >= (settings.busy_requests or math.inf)
            or self.prefill_tokens(now) >= (settings.busy_prefill_tokens or math.inf)
            or self.decode_tokens >= (settings.busy_decode_tokens or math.inf)
        )

    def may_have_queue(self, now: float) -> bool:
        """Whether requests seem to have to wait for a place in the engine."""
        in_flight = self.requests + self.others.as_of(now).requests
        return (
            self.not_begun > _MOST_NOT_BEGUN
            or in_flight > self.engine_limit.requests - self.engine_limit.spare
        )

    def added_tokens(self, tokens: int, hashes: Hashes) -> int:
        """Return the tokens of a prompt that no request in flight on this worker shares."""
        return tokens - self._active.shared(hashes) * self._hash_tokens

    def book(self, request: str, tokens: int, hashes: Hashes, prefill: int, now: float) -> None:
        self.requests += 1
        self.not_begun += 1
        self.others.note_own(self.requests, now)
        self.decode_tokens += self.added_tokens(tokens, hashes)
        self._active.add(hashes, self.name)
        self._prefill_tokens = self.prefill_tokens(now) + prefill
        self._prefills[request] = prefill
        self._on_change()

    def end_prefill(self, request: str, now: float) -> None:
        left = self.prefill_tokens(now) - self._prefills.pop(request, 0)
        self._prefill_tokens = left if self._prefills else 0.0
        self._on_change()

    def release(self, request: str, tokens: int, hashes: Hashes, now: float) -> None:
        self.end_prefill(request, now)
        self.requests -= 1
        self.others.note_own(self.requests, now)
        self._active.remove(hashes, self.name)
        self.decode_tokens -= self.added_tokens(tokens, hashes)

    def prefill_tokens(self, now: float) -> float:
        """Return the booked prefill that is not done yet.

        If a prefill rate is set, the engine is assumed to work through its prefills in order at that rate.
        """
        done = self.speeds.decay_rate * (now - self._as_of) if self._prefills else 0.0
        self._as_of = now
        while done > 0 and self._prefills:
            oldest = next(iter(self._prefills))
            step = min(done, self._prefills[oldest])
            done -= step
            self._prefills[oldest] -= step
            self._prefill_tokens -= step
            if not self._prefills[oldest]:
                del self._prefills[oldest]
        return self._prefill_tokens if self._prefills else 0.0
