"""The interface for policies, and the four that are built in."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct

from kvbus.base.terms import TierMatch
from kvbus.selection.terms import Amount, Worker


class Candidate(Struct, gc=False):
    """One worker, as a policy sees it for one request.

    Figures that the request's role must ignore are 0, so a policy need not look at roles. A prefill request
    has only the first four after `worker`, and a decode request only `decode_tokens` and `added_tokens`.

    Attributes:
        worker: The worker.
        prompt_tokens: The length of the request's prompt.
        match: The index's answer for this worker, by tier.
        cached_tokens: That answer, discounted for slower tiers and doubtful accuracy. If the policy takes
            guesses and the guess is higher, it is the guess.
        prefill_tokens: The prefill that is booked on the worker and not done yet.
        decode_tokens: The tokens in the prompts of its requests, with a shared prefix counted once.
        added_tokens: What this request would add to `decode_tokens`.
        requests: How many requests it has in flight.
        hot_tokens: The length of the prompt's prefix that at least `Settings.hot_requests` requests in flight
            share, on any workers.
    """

    worker: Worker
    prompt_tokens: int
    match: TierMatch
    cached_tokens: float
    prefill_tokens: float
    decode_tokens: float
    added_tokens: float
    requests: float
    hot_tokens: int = 0


class Policy(Struct):
    """The base class of routing policies. A subclass's fields are its options, and each needs a default.

    Attributes:
        name: The name that users type, in lower case.
        guesses: Whether `Candidate.cached_tokens` should assume that a prompt which was just sent to a worker
            is cached there, before any event confirms it.
    """

    name: ClassVar[str]
    guesses: ClassVar[bool] = False

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        """Return a cost for each of the `candidates`, in order.

        The lowest cost wins, and a tie goes to the worker that was chosen longest ago.
        """
        raise NotImplementedError


class RoundRobin(Policy):
    """Gives every worker the same cost, so that they are chosen in turn."""

    name = "round_robin"

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        return [0.0] * len(candidates)


class LeastLoaded(Policy):
    """Chooses the worker with the least booked load, and ignores the cache."""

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
    """The default policy. It weighs cache misses against booked load.

    A missed token costs more than the time to compute it, because it also delays other requests and evicts
    blocks that they could reuse.
    """

    name = "kv"
    guesses = True
    overlap_credit: Amount = 5.0
    hot_credit: Amount = 1.0  # lower, since another copy of a hot prefix will serve many requests
    decode_weight: Amount = 0.13
    request_weight: Amount = 0.15

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        # Requests that share one cached prefix add almost no tokens, so only their number shows that
        # they are piling up on one worker. That number is multiplied by the prompt's length, so that they
        # spill over to other workers at the same count however long the prefix is.
        return [
            c.prefill_tokens
            + self.hot_credit * max(c.hot_tokens - c.cached_tokens, 0)
            + self.overlap_credit * (c.prompt_tokens - max(c.cached_tokens, c.hot_tokens))
            + self.decode_weight * c.decode_tokens
            + self.request_weight * c.requests * (c.prompt_tokens + 1)
            for c in candidates
        ]


BUILT_IN: dict[str, type[Policy]] = {kind.name: kind for kind in (RoundRobin, LeastLoaded, Baseline, Kv)}
