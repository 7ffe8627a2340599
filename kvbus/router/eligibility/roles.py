"""Sorts the workers that could take a request by the part that each can play in it. No I/O."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvbus.http.errors import InvalidRequest, Unavailable
from kvbus.router.fleet.worker import FleetWorker
from kvbus.upstream.plugin_calls import hand_off_for
from kvbus.upstream.splitting import Splitting, pairings


class Roles(NamedTuple):
    """The workers among which to choose. Each in `prefill` has a partner in `decode`, and the reverse."""

    aggregated: Sequence[FleetWorker]
    alone: Sequence[FleetWorker] = ()  # decode workers that can serve the request by themselves
    prefill: Sequence[FleetWorker] = ()
    decode: Sequence[FleetWorker] = ()


def sort_by_role(
    request: Splitting,
    *,
    capable: Sequence[FleetWorker],
    serving: Sequence[FleetWorker],
    best_of: Callable[[Sequence[FleetWorker]], Sequence[FleetWorker]],
    may_split: bool,
) -> Roles:
    """`serving` are the `capable` workers that take requests.

    `best_of` keeps the workers that are worth trying now, or raises Unavailable. So does this.
    """
    whole = [w for w in serving if w.role == "aggregated" or request.decodes_alone_on(w)]
    splitting = [w for w in serving if may_split and request.splits_on(w)]
    prefill = [w for w in splitting if w.role == "prefill"]
    # A decode worker that seems to be down would waste a prefill, so it is tried alone if it can be.
    decode = [
        w
        for w in splitting
        if w.role == "decode" and ((w.healthy and w.state != "down") or not request.decodes_alone_on(w))
    ]
    # While a healthy worker can serve it whole, a prefill worker that seems to be down is no last resort.
    if any(worker.healthy for worker in whole):
        prefill = [worker for worker in prefill if worker.healthy]
    try:
        prefill = list(best_of(_with_partners(prefill, decode)))
    except Unavailable:
        prefill = []
    decode = _with_partners(decode, prefill)
    if not (whole or decode):
        raise _why_none(request, capable, may_split)
    best = set(best_of(list(dict.fromkeys([*whole, *decode]))))
    whole, decode = ([worker for worker in some if worker in best] for some in (whole, decode))
    return Roles(
        aggregated=[worker for worker in whole if worker.role == "aggregated"],
        alone=[worker for worker in whole if worker.role == "decode"],
        prefill=_with_partners(prefill, decode),
        decode=decode,
    )


def _with_partners(workers: Sequence[FleetWorker], others: Sequence[FleetWorker]) -> list[FleetWorker]:
    paired = {worker for alike, _ in pairings(workers, others) for worker in alike}
    return [worker for worker in workers if worker in paired]


def _why_none(
    request: Splitting, capable: Sequence[FleetWorker], may_split: bool
) -> InvalidRequest | Unavailable:
    decode = [worker for worker in capable if worker.role == "decode"]
    if any(w.role == "aggregated" or request.decodes_alone_on(w) for w in capable):
        return Unavailable("every worker for this model is drained, asleep or unreachable; see GET /workers")
    if not decode:
        return Unavailable("this model has only prefill workers; add a decode worker or an aggregated one")
    if any(map(request.splits_on, decode)) and not may_split:
        return Unavailable("this model's workers need a hand-off, and none is run here; use `kvbus router`")
    if any(map(request.splits_on, decode)):
        return Unavailable(
            "this request needs a prefill worker and a decode worker of one engine and release, and no such pair "
            "is usable; see GET /workers"
        )
    if not any(map(hand_off_for, decode)):
        return Unavailable(
            "the router knows no hand-off for this model's engine; install its plugin beside the router, or add "
            "an aggregated worker"
        )
    return InvalidRequest(
        "this model's workers cannot split this request, and none can serve it alone; send one prompt, and ask "
        "for one sample and for no logprobs of the prompt, or add an aggregated worker"
    )
