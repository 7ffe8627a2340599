"""The interface for policies, and the four that are built in."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct

from kvbus.base.terms import TierMatch
from kvbus.selection.terms import Amount, Worker


class Candidate(Struct, gc=False):
    """A worker as it stands for one request. Whatever the request's role must ignore is 0."""

    worker: Worker
    prompt_tokens: int
    match: TierMatch  # the index's own answer
    cached_tokens: float  # that answer weighed by tier and accuracy, or a guess if it is higher
    prefill_tokens: float  # booked and not yet done
    decode_tokens: float  # in the prompts of its requests, with a shared prefix counted once
    added_tokens: float  # what this request would add to `decode_tokens`
    requests: float
    hot_tokens: int = 0  # the start of the prompt that many requests in flight share, on any workers


class Policy(Struct):
    """Its fields are its options, and each needs a default."""

    name: ClassVar[str]
    guesses: ClassVar[bool] = False  # whether `cached_tokens` counts requests that no event has confirmed

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        """A cost for each candidate. The lowest wins, and ties rotate."""
        raise NotImplementedError


class RoundRobin(Policy):
    name = "round_robin"

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        return [0.0] * len(candidates)


class LeastLoaded(Policy):
    name = "least_loaded"

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        # A request counts for something even when its prompt's length is unknown.
        return [c.prefill_tokens + c.decode_tokens + c.requests for c in candidates]


class Baseline(Policy):
    """NVIDIA Dynamo's cost function with its default weights, in tokens instead of blocks."""

    name = "baseline"
    overlap_credit: Amount = 1.0
    prefill_weight: Amount = 1.0
    request_weight: Amount = 0.0

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        costs = []
        for c in candidates:
            gpu, cpu, disk, _ = c.match
            credit = self.overlap_credit * gpu + 0.75 * (cpu - gpu) + 0.25 * (disk - cpu)
            prefill = max(0.0, c.prefill_tokens + c.prompt_tokens - credit)
            decode = c.decode_tokens + c.added_tokens
            costs.append(self.prefill_weight * prefill + decode + self.request_weight * c.requests)
        return costs


class Kv(Policy):
    """A miss costs more than the wait for it: it also delays others, and evicts what they could reuse."""

    name = "kv"
    guesses = True
    overlap_credit: Amount = 5.0
    hot_credit: Amount = 1.0  # a copy of a hot prefix serves many, so a miss costs only the wait
    decode_weight: Amount = 0.13
    request_weight: Amount = 0.15

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        # Requests that share one cached prefix add almost no tokens, so only their number shows a herd.
        # It is weighed by the prompt, so a herd spills over at the same size whatever its prefix's length.
        return [
            c.prefill_tokens
            + self.hot_credit * max(c.hot_tokens - c.cached_tokens, 0)
            + self.overlap_credit * (c.prompt_tokens - max(c.cached_tokens, c.hot_tokens))
            + self.decode_weight * c.decode_tokens
            + self.request_weight * c.requests * (c.prompt_tokens + 1)
            for c in candidates
        ]


BUILT_IN: dict[str, type[Policy]] = {kind.name: kind for kind in (RoundRobin, LeastLoaded, Baseline, Kv)}
