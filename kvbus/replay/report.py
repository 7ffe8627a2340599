"""The figures of a run, and the record of each request."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from kvbus.replay.fleet.cache import Cache
from kvbus.replay.fleet.job import Job
from kvbus.replay.fleet.pool import Pool
from kvbus.replay.fleet.simulation import Simulation
from kvbus.replay.spec import Sla, Spec
from kvbus.replay.trace import Trace


def pooled_reuse(spec: Spec, trace: Trace) -> float:
    """The reuse of one cache as large as all that take prompts at the start, serving each in no time."""
    capacity = sum(map(sum, next(iter(spec.pools.values()))))
    cache, block = Cache(capacity), spec.engine.block_size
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
    jobs, now, gaps = run.jobs, run.clock.now, run.pools[-1].gaps
    seconds = now / 1000 or math.inf
    started = [job for job in jobs if job.cached_tokens is not None]
    asked = sum(job.entry.prompt for job in started) or math.inf
    outcomes = Counter(job.outcome for job in jobs)
    good = sum(_meets(job, run.spec.sla) for job in jobs)
    worker_ms = sum(ms for pool in run.pools for ms in _lives_ms(pool).values())
    figures = {
        "simulated": True,
        "seed": run.spec.seed,
        "requests": len(jobs),
        **{key: outcomes[key] for key in ("completed", "unfinished", "too_long", "refused", "failed")},
        "reuse": sum(job.cached_tokens or 0 for job in started) / asked,
        "predicted_reuse": sum(job.choice.cached_tokens for job in started if job.choice) / asked,
        "pooled_reuse": pooled,
        **_spread("ttft", Counter(ms for job in jobs if (ms := job.ttft_ms) is not None)),
        **_spread("itl", {hundredths / 100: count for hundredths, count in gaps.counts.items()}),
        **_spread("e2e", Counter(ms for job in jobs if (ms := job.e2e_ms) is not None)),
        "duration_s": now / 1000,
        "requests_per_s": outcomes["completed"] / seconds,
        "output_tokens_per_s": sum(job.made for job in jobs) / seconds,
        "goodput_per_s": good / seconds,
        "within_sla": good / len(jobs),
        "load_imbalance": max(map(_imbalance, run.pools)),
        "gpu_hours": worker_ms * run.spec.engine.gpus / 3_600_000,
        "peak_workers": max(count for _, count in fleet_sizes(run)),
        "preemptions": sum(job.preemptions for job in jobs),
        "restarts": run.restarts,
    }
    if gaps.tokens:
        figures["itl_mean_ms"] = gaps.total_ms / gaps.tokens
    return _rounded(figures)


def records(run: Simulation) -> Iterator[dict[str, Any]]:
    """In order of arrival. No adapter or salt is written."""
    for job in run.jobs:
        choice = job.choice
        yield _rounded(
            {
                "simulated": True,
                "request": int(job.id),
                "outcome": job.outcome,
                "arrival_ms": job.entry.at_ms,
                "sent_ms": job.sent_ms,
                "routed_ms": job.routed_ms,
                "prompt_tokens": job.entry.prompt,
                "output_tokens": job.made,
                "worker": job.worker,
                "decode_worker": job.decode_worker,
                "cost": choice and choice.cost,
                "overlap_tokens": choice and choice.cached_tokens,
                "guessed_tokens": choice and choice.guessed_tokens,
                "cached_tokens": job.cached_tokens,
                "ttft_ms": job.ttft_ms,
                "itl_ms": job.itl_ms,
                "e2e_ms": job.e2e_ms,
                "preemptions": job.preemptions,
                "retries": job.retries,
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


def _meets(job: Job, sla: Sla) -> bool:
    limits = (job.ttft_ms, sla.ttft_ms), (job.itl_ms, sla.itl_ms), (job.e2e_ms, sla.e2e_ms)
    return job.outcome == "completed" and all((ms or 0) <= (most or math.inf) for ms, most in limits)


def _spread(name: str, counts: Mapping[float, int]) -> dict[str, float | None]:
    keys = [f"{name}_{figure}_ms" for figure in ("mean", "median", "p99")]
    if not counts:
        return dict.fromkeys(keys)
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    mean = sum(value * counts[value] for value in values) / ranks[-1]
    median, p99 = (values[bisect_left(ranks, share * ranks[-1])] for share in (0.5, 0.99))
    return dict(zip(keys, (mean, median, p99), strict=True))


def _lives_ms(pool: Pool) -> dict[str, float]:
    return {
        name: (pool.clock.now if instance.removed_ms is None else instance.removed_ms) - instance.added_ms
        for instance in pool.instances
        for name in instance.blocks
    }


def _imbalance(pool: Pool) -> float:
    """The busiest worker's computed tokens a second, over the pool's."""
    lives = _lives_ms(pool)
    tokens = {name: count for instance in pool.instances for name, count in instance.tokens().items()}
    if not (rates := [count / lives[name] for name, count in tokens.items() if count and lives[name]]):
        return 1.0
    return max(rates) * sum(lives.values()) / sum(tokens.values())
