"""What the router has sent to one worker."""

from bisect import bisect_left, insort
from collections import OrderedDict
from typing import TypeAlias

from kvbus.selection.terms import Settings

Hashes: TypeAlias = tuple[int, ...]


class Prefixes:
    """A bag of prompts. In sorted order, those that share most with a prompt are its neighbours."""

    def __init__(self, whole: "Prefixes | None" = None) -> None:
        self._sorted: list[Hashes] = []
        self._whole = whole  # a larger bag that holds all these too

    def add(self, hashes: Hashes) -> None:
        insort(self._sorted, hashes)
        if self._whole:
            self._whole.add(hashes)

    def remove(self, hashes: Hashes) -> None:
        del self._sorted[bisect_left(self._sorted, hashes)]
        if self._whole:
            self._whole.remove(hashes)

    def shared(self, hashes: Hashes, prompts: int = 1) -> int:
        """The most leading hashes that this many prompts here have in common with these."""
        if len(self._sorted) < prompts or not hashes:
            return 0
        at = bisect_left(self._sorted, hashes)
        if at + prompts <= len(self._sorted) and self._sorted[at + prompts - 1][: len(hashes)] == hashes:
            return len(hashes)
        near = self._sorted[max(at - prompts, 0) : at + prompts]
        return sorted([_common(hashes, other) for other in near])[-prompts]


def _common(one: Hashes, other: Hashes) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:  # a hash names its whole prefix, so the first difference can be bisected
        middle = (low + high) // 2
        if one[middle] == other[middle]:
            low = middle + 1
        else:
            high = middle
    return low


class Account:
    def __init__(self, settings: Settings, all_active: Prefixes, all_guesses: Prefixes) -> None:
        self.requests = 0
        self.decode_tokens = 0
        self.guesses = Prefixes(all_guesses)
        self._active = Prefixes(all_active)
        self._hash_tokens = settings.hash_tokens
        self._rate = settings.prefill_tokens_per_second
        self._prefills: OrderedDict[str, float] = OrderedDict()  # tokens left, oldest first
        self._prefill_tokens = 0.0
        self._as_of = 0.0

    def added_tokens(self, tokens: int, hashes: Hashes) -> int:
        return tokens - self._active.shared(hashes) * self._hash_tokens

    def book(self, request: str, tokens: int, hashes: Hashes, prefill: int, now: float) -> None:
        self.requests += 1
        self.decode_tokens += self.added_tokens(tokens, hashes)
        self._active.add(hashes)
        self._prefill_tokens = self.prefill_tokens(now) + prefill
        self._prefills[request] = prefill

    def end_prefill(self, request: str, now: float) -> None:
        left = self.prefill_tokens(now) - self._prefills.pop(request, 0)
        self._prefill_tokens = left if self._prefills else 0.0

    def release(self, request: str, tokens: int, hashes: Hashes, now: float) -> None:
        self.end_prefill(request, now)
        self.requests -= 1
        self._active.remove(hashes)
        self.decode_tokens -= self.added_tokens(tokens, hashes)

    def prefill_tokens(self, now: float) -> float:
        """The engine is taken to work through its prefills in order, at the estimated rate."""
        if not self._rate:
            return self._prefill_tokens
        done, self._as_of = self._rate * (now - self._as_of), now
        while done > 0 and self._prefills:
            oldest = next(iter(self._prefills))
            step = min(done, self._prefills[oldest])
            done -= step
            self._prefills[oldest] -= step
            self._prefill_tokens -= step
            if not self._prefills[oldest]:
                del self._prefills[oldest]
        return self._prefill_tokens if self._prefills else 0.0
