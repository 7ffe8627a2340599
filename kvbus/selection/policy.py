"""The interface for policies, and the four that are built in."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct

from kvbus.base.terms import TierMatch
from kvbus.selection.terms import Amount, Fraction, Worker

# A copy of a common prefix is free up to the first of these, and has its whole price from the second. They are
# pressures, relative to the lowest among the workers that have the prefix.
_ROOMY, _FULL = 0.6, 0.9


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
        prefill_tokens: The prefill that is booked on the worker and not done yet. This, `decode_tokens` and
            `requests` include what others have sent, as far as other routers and the engine tell.
        decode_tokens: The tokens in the prompts of its requests, with a shared prefix counted once.
        added_tokens: What this request would add to `decode_tokens`.
        requests: How many requests it has in flight.
        hot_tokens: The length of the prompt's prefix that at least `Settings.hot_requests` requests in flight
            share, on any workers.
        common_tokens: If the request starts a conversation under a prefix that others began with too, such as a
            system prompt, that prefix's length.
        pressure: The tokens that the worker has stored lately for the size of its cache, relative to all the
            candidates. Above 1, it evicts younger blocks than the others do.
        decode_scale: How much running requests slow an answer, as learned from the model's answers. 1 is usual.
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
    common_tokens: int = 0
    pressure: float = 1.0
    decode_scale: float = 1.0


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
    """NVIDIA Dynamo's cost function with its default weights, in tokens instead of blocks.

    Attributes:
        overlap_credit: What a token that is cached on the GPU takes off the prefill.
        prefill_weight: The cost of a token of prefill, if a token of a running request costs 1.
        request_weight: The cost of each running request.
    """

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
    blocks that they could reuse. It costs more still on a worker whose cache is turning over quickly.

    Attributes:
        overlap_credit: The cost of an uncached token, if a token of booked prefill costs 1.
        hot_credit: The same for a token of a hot prefix. It is lower, since another copy will serve many
            requests.
        decode_weight: The cost of each prompt token of the worker's running requests.
        request_weight: The cost of each running request, for each token of this request's prompt.
        space_weight: How much more an uncached token costs on a worker whose cache turns over faster than the
            fleet's.
    """

    name = "kv"
    guesses = True
    overlap_credit: Amount = 5.0
    hot_credit: Amount = 1.0
    decode_weight: Amount = 0.13
    request_weight: Amount = 0.15
    space_weight: Fraction = 0.5

    def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
        holders = (
            c.pressure for c in candidates if 0 < c.common_tokens <= max(c.cached_tokens, c.match.remote)
        )
        holders_pressure = min(holders, default=1.0)
        any_is_idle = any(c.requests < 1 for c in candidates)
        return [
            c.prefill_tokens
            + self._miss_cost(c, holders_pressure)
            + self._load_cost(c, any_is_idle=any_is_idle)
            for c in candidates
        ]

    def _load_cost(self, c: Candidate, *, any_is_idle: bool) -> float:
        # Requests that share one cached prefix add almost no tokens, so only their number shows that
        # they are piling up on one worker. That number is multiplied by the prompt's length, so that they
        # spill over to other workers at the same count however long the prefix is.
        running = self.decode_weight * c.decode_tokens + self.request_weight * c.requests * (
            c.prompt_tokens + 1
        )
        # A prefill stalls the worker's running requests, which an idle worker would spare them.
        stalled = c.prompt_tokens - c.cached_tokens if any_is_idle and c.requests >= 1 else 0.0
        return c.decode_scale * running + stalled

    def _miss_cost(self, c: Candidate, holders_pressure: float) -> float:
        hot = max(c.hot_tokens, c.cached_tokens)
        common = max(c.common_tokens, hot)
        price = self.overlap_credit * (1 + self.space_weight * (c.pressure - 1))
        copy = self.hot_credit * (hot - c.cached_tokens) + price * (common - hot)
        if c.common_tokens and self.space_weight:
            # Unless a system prompt is copied to a worker with room to spare, no conversation would use that room.
            copy *= min(max((c.pressure / holders_pressure - _ROOMY) / (_FULL - _ROOMY), 0.0), 1.0)
        return copy + price * (c.prompt_tokens - common)


BUILT_IN: dict[str, type[Policy]] = {kind.name: kind for kind in (RoundRobin, LeastLoaded, Baseline, Kv)}
