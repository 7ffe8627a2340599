"""Combines the index's matches with the booked load, into the candidates that a policy compares."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from kvbus.base.terms import MAY_BE_HIGH, Role, TierMatch
from kvbus.selection.bookings import Hashes, WorkerBookings
from kvbus.selection.policy import Candidate
from kvbus.selection.reports import OthersLoad
from kvbus.selection.terms import Request, Settings, Worker

_NO_MATCH = TierMatch(0, 0, 0, 0)


@lru_cache(1024)
def _on_gpu(tokens: int) -> TierMatch:
    return TierMatch(tokens, tokens, tokens, tokens)


def credited_tokens(match: int | TierMatch, settings: Settings) -> float:
    """What a match is worth, in tokens that are cached on the GPU."""
    if isinstance(match, int):
        return match
    gpu, cpu, disk, remote = match
    return (
        gpu
        + settings.cpu_credit * (cpu - gpu)
        + settings.disk_credit * (disk - cpu)
        + settings.remote_credit * (remote - disk)
    )


def make_candidate(
    request: Request,
    hashes: Hashes,
    remembered_tokens: int,
    worker: Worker,
    bookings: WorkerBookings,
    settings: Settings,
    now: float,
) -> Candidate:
    """Describe one worker for one request, from this router's own bookings.

    The figures that the request's role must ignore are 0.
    """
    if request.role == "decode":  # the prompt's cache arrives from the prefill worker
        return Candidate(worker, 0, _NO_MATCH, 0, 0, bookings.decode_tokens, request.tokens, 0)
    match = request.matches.get(worker.name, _NO_MATCH)
    if isinstance(match, int):
        match = _on_gpu(match)
    cached = credited_tokens(match, settings)
    if worker.accuracy in MAY_BE_HIGH:
        cached *= settings.doubt_credit
    guessed = guessed_tokens(request, hashes, bookings, settings)
    cached = min(max(cached, guessed, remembered_tokens), request.tokens)
    candidate = Candidate(worker, request.tokens, match, cached, bookings.prefill_tokens(now), 0, 0, 0)
    if request.role == "aggregated":
        candidate.decode_tokens = bookings.decode_tokens
        candidate.added_tokens = bookings.added_tokens(request.tokens, hashes)
        candidate.requests = bookings.requests
        candidate.decode_scale = bookings.speeds.decode_scale
    return candidate


def add_others_load(
    candidate: Candidate, role: Role, others: OthersLoad, usual_prefill: float, now: float
) -> None:
    """Add what others have sent to the worker. A report does not say how long the waiting prompts are."""
    requests, waiting, prefill, tokens = others.as_of(now)
    if role != "decode":
        candidate.prefill_tokens += prefill + waiting * usual_prefill
    if role != "prefill":
        candidate.decode_tokens += tokens
    if role == "aggregated":
        candidate.requests += requests


def guessed_tokens(request: Request, hashes: Hashes, bookings: WorkerBookings, settings: Settings) -> int:
    """Return the tokens that the worker will reuse if the prompts sent to it recently are cached."""
    if not (shared := bookings.guesses.shared(hashes)):
        return 0
    most = max(request.tokens - 1, 0) // settings.hash_tokens  # an engine always computes the last token
    return min(shared, most) * settings.hash_tokens


def average_unaddressable_ranks(candidates: Sequence[Candidate]) -> None:
    """Make ranks look alike where the engine, and not the router, picks the rank.

    Each gets the mean of its instance's figures, for the policy to compare, and the worst of its instance's
    matches, since that is all that can be promised.
    """
    instances = defaultdict(list)
    for candidate in candidates:
        if not candidate.worker.addressable:
            instances[candidate.worker.instance or candidate.worker.name].append(candidate)
    for ranks in instances.values():
        worst = TierMatch(*map(min, zip(*(rank.match for rank in ranks), strict=True)))
        for field in (
            "cached_tokens",
            "prefill_tokens",
            "decode_tokens",
            "added_tokens",
            "requests",
            "pressure",
        ):
            mean = fmean(getattr(rank, field) for rank in ranks)
            for rank in ranks:
                setattr(rank, field, mean)
        for rank in ranks:
            rank.match = worst
