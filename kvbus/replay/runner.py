"""A whole run: the trace, then each policy in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kvbus.base.errors import KvbusError
from kvbus.replay import report, trace, workload
from kvbus.replay.fleet.simulation import Simulation
from kvbus.replay.spec import Spec

_MOST_PERIODS = 1_000_000


class Result(NamedTuple):
    summary: dict[str, Any]
    records: list[dict[str, Any]]
    fleet_sizes: list[tuple[float, int]]


def load(spec: Spec) -> trace.Trace:
    traffic = spec.traffic
    chunk = traffic.trace_block_size if spec.trace else workload.CHUNK_TOKENS
    lines = (
        trace.read(spec.trace, chunk) if spec.trace else workload.conversations(traffic.requests, spec.seed)
    )
    return trace.Trace(lines, chunk, spec.engine.block_size, traffic.speedup)


def replay(
    spec: Spec, progress: Callable[[str, int, int], None] = lambda *_: None, *, records: bool = True
) -> dict[str, Result]:
    """`progress` is told the policy, how many requests there are, and how many have ended."""
    requests = load(spec)
    _check_periods(spec, requests.entries[-1].at_ms / 1000)
    pooled = report.pooled_reuse(spec, requests)
    results = {}
    for name, policy in spec.policies.items():
        run = Simulation(spec, requests, policy).run(partial(progress, name, len(requests.entries)))
        results[name] = Result(
            report.summary(run, pooled), list(report.records(run)) if records else [], report.fleet_sizes(run)
        )
    return results


def _check_periods(spec: Spec, span_s: float) -> None:
    """A scaler and restarts take their steps however idle the fleet is."""
    span_s = min(span_s, spec.traffic.duration_s or span_s)
    periods = {
        "scaling.interval_s": spec.scaling.interval_s if spec.scaler else None,
        "faults.restart_every_s": spec.faults.restart_every_s,
    }
    for key, period in periods.items():
        if period and span_s / period > _MOST_PERIODS:
            raise KvbusError(
                f"the requests span {span_s:,.0f} s, which is over {_MOST_PERIODS:,} times `{key}`; "
                "raise that, or check that every `timestamp` is in milliseconds"
            )
