"""From matches and bookings to the candidates that a policy compares."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from kvbus.base.terms import MAY_BE_HIGH, TierMatch
from kvbus.selection.load import Account, Hashes
from kvbus.selection.policy import Candidate
from kvbus.selection.terms import Request, Settings, Worker

_NOTHING = TierMatch(0, 0, 0, 0)


@lru_cache(1024)
def _on_gpu(tokens: int) -> TierMatch:
    return TierMatch(tokens, tokens, tokens, tokens)


def weigh(
    request: Request,
    hashes: Hashes,
    hot: int,
    worker: Worker,
    account: Account,
    settings: Settings,
    now: float,
) -> Candidate:
    if request.role == "decode":  # the prompt's cache arrives from the prefill worker
        return Candidate(worker, 0, _NOTHING, 0, 0, account.decode_tokens, request.tokens, 0)
    match = request.matches.get(worker.name, _NOTHING)
    if isinstance(match, int):
        match = _on_gpu(match)
    gpu, cpu, disk, remote = match
    cached = (
        gpu
        + settings.cpu_credit * (cpu - gpu)
        + settings.disk_credit * (disk - cpu)
        + settings.remote_credit * (remote - disk)
    )
    if worker.accuracy in MAY_BE_HIGH:
        cached *= settings.doubt_credit
    cached = min(max(cached, guessed_tokens(request, hashes, account, settings)), request.tokens)
    candidate = Candidate(worker, request.tokens, match, cached, account.prefill_tokens(now), 0, 0, 0)
    if request.role == "aggregated":
        candidate.decode_tokens = account.decode_tokens
        candidate.added_tokens = account.added_tokens(request.tokens, hashes)
        candidate.requests = account.requests
        candidate.hot_tokens = hot
    return candidate


def guessed_tokens(request: Request, hashes: Hashes, account: Account, settings: Settings) -> int:
    if not (shared := account.guesses.shared(hashes)):
        return 0
    most = max(request.tokens - 1, 0) // settings.hash_tokens  # an engine always computes the last token
    return min(shared, most) * settings.hash_tokens


def blur_ranks(candidates: Sequence[Candidate]) -> None:
    """Where the engine picks the rank, expect the mean of its ranks, and promise only the worst."""
    instances = defaultdict(list)
    for candidate in candidates:
        if not candidate.worker.addressable:
            instances[candidate.worker.instance or candidate.worker.name].append(candidate)
    for ranks in instances.values():
        worst = TierMatch(*map(min, zip(*(rank.match for rank in ranks), strict=True)))
        for field in ("cached_tokens", "prefill_tokens", "decode_tokens", "added_tokens", "requests"):
            mean = fmean(getattr(rank, field) for rank in ranks)
            for rank in ranks:
                setattr(rank, field, mean)
        for rank in ranks:
            rank.match = worst
