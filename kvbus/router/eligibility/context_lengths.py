"""Leaves out the workers whose context is too short for a request. No I/O."""

from collections.abc import Callable, Sequence

from kvbus.router.context import RequestContext
from kvbus.router.fleet.worker import FleetWorker
from kvbus.upstream.apis import LISTED, UNCACHED_PATHS
from kvbus.upstream.splitting import Splitting

_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")  # the first that is set counts


def long_enough(request: RequestContext, capable: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
    """Those that can hold the prompt and the output that it asks for, or else the longest, which will refuse it."""
    body = request.body
    if body.api is LISTED or body.path in UNCACHED_PATHS:
        return capable
    limits = (body.fields.get(name) for name in _OUTPUT_LIMITS)
    output = max(next((limit for limit in limits if type(limit) is int), 1), 1)

    def fits(worker: FleetWorker) -> bool:
        tokens = request.tokens.get(worker.engine)
        prompt = len(tokens.ids) if tokens else request.most_tokens or len(body.raw)
        return prompt + (1 if worker.role == "prefill" else output) <= worker.context_length

    def can_serve_now(worker: FleetWorker) -> bool:
        is_allowed = not request.allows or request.allows(worker)
        return worker.is_usable and is_allowed and worker.url not in request.tried_urls

    prefill = [worker for worker in capable if worker.role == "prefill"]
    others = [worker for worker in capable if worker.role != "prefill"]
    # If a worker that is known to fit is away, the client should hear that, and not that its prompt is too long.
    if not any(fits(worker) and worker.engine in request.tokens for worker in others):
        others = list(filter(can_serve_now, others)) or others
    others = _fitting_or_longest(others, fits)
    splitting = Splitting(body, is_watched=request.watches_hand_off)
    if any(worker.role == "aggregated" or splitting.decodes_alone_on(worker) for worker in others):
        return [*others, *filter(fits, prefill)]
    return [*others, *_fitting_or_longest(prefill, fits)]


def for_prompt(length: int, workers: Sequence[FleetWorker]) -> list[FleetWorker]:
    """As `long_enough`, for a prompt of this many tokens and nothing more."""
    return _fitting_or_longest(workers, lambda worker: length < worker.context_length)


def _fitting_or_longest(
    workers: Sequence[FleetWorker], fits: Callable[[FleetWorker], bool]
) -> list[FleetWorker]:
    longest = max((worker.context_length for worker in workers), default=0)
    return list(filter(fits, workers)) or [worker for worker in workers if worker.context_length == longest]
