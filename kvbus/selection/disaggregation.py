"""The choices that come before a worker's: whether to split a request between two workers at all."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvbus.base.terms import Role
from kvbus.selection.chooser import Chooser
from kvbus.selection.policy import Kv, Policy
from kvbus.selection.terms import Request, Settings, Worker

# A decode worker is preferred for its cache until it holds this many prompts' worth of tokens more than the least
# loaded one. Otherwise every short question under a long system prompt would go to the first worker to have it.
_MOST_EXTRA_PROMPTS = 2


def decode_holder(
    chooser: Chooser,
    request: Request,
    workers: Sequence[Worker],
    settings: Settings,
    now: float,
) -> str | None:
    """See `Selector.decode_holder`. `workers` are the decode workers that are not busy."""
    if not any(worker.name in request.matches for worker in workers):
        return None
    # Only the candidates are wanted, and this policy's shortlist has the holders whatever the router's policy is.
    candidates = chooser.choose(Kv(), replace(request, role="aggregated"), workers, now).candidates
    limit = min(each.decode_tokens for each in candidates) + _MOST_EXTRA_PROMPTS * request.tokens
    # The tail is computed between the steps of the worker's other requests, so each of them waits for it too.
    holders = [
        each
        for each in candidates
        if (tail := request.tokens - each.match.gpu) <= each.match.gpu
        and tail * (each.requests + 1) <= settings.decode_tail_tokens
        and each.decode_tokens <= limit
    ]
    best = min(holders, key=lambda each: (each.decode_tokens, -each.match.gpu), default=None)
    return best.worker.name if best else None


def prompt_worker(
    chooser: Chooser, policy: Policy, request: Request, workers: Mapping[Role, Sequence[Worker]], now: float
) -> str | None:
    """See `Selector.prompt_worker`. Return None if `workers` has neither an aggregated worker nor a pair."""
    best = {
        role: chooser.choose(policy, replace(request, role=role), some, now).choice
        for role, some in workers.items()
        if some
    }
    costs = {best["aggregated"].worker: best["aggregated"].cost} if "aggregated" in best else {}
    if "prefill" in best and "decode" in best:
        costs[best["prefill"].worker] = best["prefill"].cost + best["decode"].cost
    return min(costs, key=lambda name: (costs[name], chooser.last_turn(name)), default=None)
