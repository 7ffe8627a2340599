"""Runs a whole simulation: it loads the trace, and then plays it under each policy in turn."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvbus.analytics.report import Report
from kvbus.base.errors import KvbusError
from kvbus.replay import formats, recorded, report, trace, workload
from kvbus.replay.config import make_spec
from kvbus.replay.fleet.simulation import Simulation
from kvbus.replay.spec import Spec, Traffic

_MOST_PERIODS = 1_000_000


class PolicyResult(NamedTuple):
    """One policy's summary figures, a record for each request, the fleet's size over time, and the cache report."""

    summary: dict[str, Any]
    records: list[dict[str, Any]]
    fleet_sizes: list[tuple[float, int]]
    report: Report


def load(spec: Spec, warn: Callable[[str], None] = lambda _: None) -> trace.Trace:
    """`warn` is given each doubt about the trace, in the form "cause; remedy"."""
    if not spec.trace:
        lines = workload.conversations(spec.traffic.requests, spec.seed)
        return trace.Trace(lines, spec.engine.block_size, spec.traffic)
    lines, doubts = formats.read(spec.trace, spec.traffic)
    doubts += recorded.doubts(lines, spec.trace)
    requests = trace.Trace(lines, spec.engine.block_size, spec.traffic)
    if len(lines) > 1 and not requests.shares_prefixes:
        doubts.append("no two prompts share a prefix, so no policy can reuse anything; check its `hash_ids`")
    for doubt in doubts:
        warn(f"{spec.trace}: {doubt}")
    return requests


def replay(
    spec: Spec,
    progress: Callable[[str, int, int], None] = lambda *_: None,
    *,
    records: bool = True,
    warn: Callable[[str], None] = lambda _: None,
) -> dict[str, PolicyResult]:
    """Simulate each of the spec's policies, and return the results by policy name.

    `progress` is called with the policy's name, the number of requests, and how many have ended.
    """
    requests = load(spec, warn)
    _check_periods(spec, requests.entries[-1].at_ms / 1000)
    pooled = report.pooled_reuse(spec, requests)
    results = {}
    for name, policy in spec.policies.items():
        run = Simulation(spec, requests, policy).run(partial(progress, name, len(requests.entries)))
        cache_report = run.accounts.report()
        results[name] = PolicyResult(
            summary=report.summary(run, pooled) | {"misses": cache_report.misses},
            records=list(report.records(run)) if records else [],
            fleet_sizes=report.fleet_sizes(run),
            report=cache_report,
        )
    return results


def report_of_trace(path: Path, warn: Callable[[str], None]) -> Report:
    """What the routers recorded in the trace. One that has no such record is replayed on the default fleet."""
    if formats.read_recorded(path):
        lines, _ = formats.read(path, Traffic())
        if len(known := recorded.recorded_of(lines)) < len(lines):
            warn(
                f"{path}: {len(lines) - len(known):,} requests have no record of their misses, and are left out"
            )
        return recorded.report(known)
    spec = make_spec({"trace": str(path), "policies": "kv", "seed": 0})
    made = replay(spec, records=False, warn=warn)["kv"].report
    made.notes.append(
        "The trace does not describe its fleet, so it was replayed on the default one with `kv`."
    )
    return made


def _check_periods(spec: Spec, span_s: float) -> None:
    """Refuse a run that would take too long: a scaler and restarts take steps even in an idle fleet."""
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
