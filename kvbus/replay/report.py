"""The figures of a run, and the record of each request."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from kvbus.replay.fleet.pool import Pool
from kvbus.replay.fleet.request import SimulatedRequest
from kvbus.replay.fleet.simulation import Simulation
from kvbus.replay.spec import Sla, Spec
from kvbus.replay.trace import Trace
from kvbus.sim.cache import PrefixCache


def pooled_reuse(spec: Spec, trace: Trace) -> float:
    """Return the reuse of one shared cache, as a yardstick for the fleet's.

    That cache is as large as those of the first pool's initial workers together, and serves each request in
    no time.
    """
    capacity = sum(map(sum, next(iter(spec.pools.values()))))
    cache, block = PrefixCache(capacity), spec.engine.block_size
    limit = (spec.traffic.duration_s or math.inf) * 1000
    reused = asked = 0
    for entry in trace.entries:
        if entry.at_ms > limit:
            break
        if not entry.fits(spec.longest):  # the fleet's reuse leaves it out too
            continue
        keys = trace.blocks(entry)[1]
        reused += cache.held(keys, min((entry.prompt - 1) // block, len(keys))) * block
        asked += entry.prompt
        cache.take(keys, 0, len(keys), 0)
        cache.release(keys, len(keys), 0, 0)
    return round(reused / max(asked, 1), 5)


def summary(run: Simulation, pooled: float) -> dict[str, Any]:
    requests, now, token_intervals = run.requests, run.clock.now, run.pools[-1].token_intervals
    seconds = now / 1000 or math.inf
    started = [request for request in requests if request.cached_tokens is not None]
    asked = sum(request.entry.prompt for request in started) or math.inf
    outcomes = Counter(request.outcome for request in requests)
    good = sum(_meets_sla(request, run.spec.sla) for request in requests)
    worker_ms = sum(ms for pool in run.pools for ms in _lifetimes_ms(pool).values())
    figures = {
        "simulated": True,
        "seed": run.spec.seed,
        "requests": len(requests),
        **{key: outcomes[key] for key in ("completed", "unfinished", "too_long", "refused", "failed")},
        "reuse": sum(request.cached_tokens or 0 for request in started) / asked,
        "predicted_reuse": sum(request.choice.cached_tokens for request in started if request.choice) / asked,
        "pooled_reuse": pooled,
        **_distribution("ttft", Counter(ms for request in requests if (ms := request.ttft_ms) is not None)),
        **_distribution(
            "itl", {hundredths / 100: count for hundredths, count in token_intervals.counts.items()}
        ),
        **_distribution("e2e", Counter(ms for request in requests if (ms := request.e2e_ms) is not None)),
        "duration_s": now / 1000,
        "requests_per_s": outcomes["completed"] / seconds,
        "output_tokens_per_s": sum(request.generated for request in requests) / seconds,
        "goodput_per_s": good / seconds,
        "within_sla": good / len(requests),
        "load_imbalance": max(map(_imbalance, run.pools)),
        "gpu_hours": worker_ms * run.spec.engine.gpus / 3_600_000,
        "peak_workers": max(count for _, count in fleet_sizes(run)),
        "preemptions": sum(request.preemptions for request in requests),
        "restarts": run.restarts,
    }
    if len(run.pools) > 1:
        figures["skipped_hand_offs"] = sum(request.skipped_hand_off for request in requests) / len(requests)
    if token_intervals.tokens:
        figures["itl_mean_ms"] = token_intervals.total_ms / token_intervals.tokens
    return _rounded(figures)


def records(run: Simulation) -> Iterator[dict[str, Any]]:
    """Yield a record for each request, in order of arrival. Adapters and salts are left out."""
    for request in run.requests:
        choice = request.choice
        yield _rounded(
            {
                "simulated": True,
                "request": int(request.id),
                "outcome": request.outcome,
                "arrival_ms": request.entry.at_ms,
                "sent_ms": request.sent_ms,
                "routed_ms": request.routed_ms,
                "wait_reason": request.wait_reason,
                "tenant": request.entry.tenant,
                "prompt_tokens": request.entry.prompt,
                "output_tokens": request.generated,
                "worker": request.worker,
                "decode_worker": request.decode_worker,
                "cost": choice and choice.cost,
                "overlap_tokens": choice and choice.cached_tokens,
                "guessed_tokens": choice and choice.guessed_tokens,
                "cached_tokens": request.cached_tokens,
                "misses": request.misses,
                "ttft_ms": request.ttft_ms,
                "itl_ms": request.itl_ms,
                "e2e_ms": request.e2e_ms,
                "preemptions": request.preemptions,
                "retries": request.retries,
            }
        )


def fleet_sizes(run: Simulation) -> list[tuple[float, int]]:
    """Each time at which the number of workers paid for changed, and the new number."""
    changes: Counter[float] = Counter()
    for instance in (instance for pool in run.pools for instance in pool.instances):
        changes[instance.added_ms] += len(instance.blocks)
        if instance.removed_ms is not None:
            changes[instance.removed_ms] -= len(instance.blocks)
    times = sorted(changes)
    return list(zip(times, accumulate(changes[time] for time in times), strict=True))


def _rounded(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {key: round(value, 5) if isinstance(value, float) else value for key, value in figures.items()}


def _meets_sla(request: SimulatedRequest, sla: Sla) -> bool:
    limits = (request.ttft_ms, sla.ttft_ms), (request.itl_ms, sla.itl_ms), (request.e2e_ms, sla.e2e_ms)
    return request.outcome == "completed" and all((ms or 0) <= (most or math.inf) for ms, most in limits)


def _distribution(name: str, counts: Mapping[float, int]) -> dict[str, float | None]:
    keys = [f"{name}_{figure}_ms" for figure in ("mean", "median", "p99")]
    if not counts:
        return dict.fromkeys(keys)
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    mean = sum(value * counts[value] for value in values) / ranks[-1]
    median, p99 = (values[bisect_left(ranks, share * ranks[-1])] for share in (0.5, 0.99))
    return dict(zip(keys, (mean, median, p99), strict=True))


def _lifetimes_ms(pool: Pool) -> dict[str, float]:
    return {
        name: (pool.clock.now if instance.removed_ms is None else instance.removed_ms) - instance.added_ms
        for instance in pool.instances
        for name in instance.blocks
    }


def _imbalance(pool: Pool) -> float:
    """Return the busiest worker's rate of computed tokens, divided by the pool's mean rate."""
    lifetimes = _lifetimes_ms(pool)
    tokens = {name: count for instance in pool.instances for name, count in instance.tokens().items()}
    if not (
        rates := [count / lifetimes[name] for name, count in tokens.items() if count and lifetimes[name]]
    ):
        return 1.0
    return max(rates) * sum(lifetimes.values()) / sum(tokens.values())
