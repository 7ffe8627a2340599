"""What the router has sent to one worker."""

from bisect import bisect_left, insort
from collections import OrderedDict
from typing import TypeAlias

Hashes: TypeAlias = tuple[int, ...]


class Prefixes:
    """A bag of prompts. In sorted order, the one that shares most with a prompt is its neighbour."""

    def __init__(self) -> None:
        self._sorted: list[Hashes] = []

    def add(self, hashes: Hashes) -> None:
        insort(self._sorted, hashes)

    def remove(self, hashes: Hashes) -> None:
        del self._sorted[bisect_left(self._sorted, hashes)]

    def shared(self, hashes: Hashes) -> int:
        """The most leading hashes that any prompt here has in common with these."""
        at = bisect_left(self._sorted, hashes)
        low = 0
        for other in self._sorted[max(at - 1, 0) : at + 1]:
            high = min(len(hashes), len(other))
            while low < high:  # a hash names its whole prefix, so the first difference can be bisected
                middle = (low + high) // 2
                if hashes[middle] == other[middle]:
                    low = middle + 1
                else:
                    high = middle
        return low


class Account:
    def __init__(self, hash_tokens: int, prefill_rate: float) -> None:
        self.requests = 0
        self.decode_tokens = 0
        self.guesses = Prefixes()
        self._active = Prefixes()
        self._hash_tokens = hash_tokens
        self._rate = prefill_rate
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
