"""Words the results, and lays them out as Markdown tables."""

from collections.abc import Callable, Sequence
from statistics import mean

from benchmarks.routers.run import PROBES, Result

# By router and workload, a result for each seed. There are none if the router cannot serve the workload.
Results = dict[tuple[str, str], list[Result]]


def describe(run: Result) -> str:
    return (
        f"{_cached(run):.1%} of {run.prompt_tokens:,} tokens cached, {run.evicted:,} blocks evicted, "
        f"{run.busiest:.0%} of requests on one engine, {run.found} of {PROBES} probes found"
    )


def tables(results: Results) -> str:
    cells: dict[str, Callable[[Sequence[Result]], str]] = {
        "% of prompt tokens cached": _mean_and_range,
        "probes found": lambda runs: f"{sum(run.found for run in runs)} of {PROBES * len(runs)}",
        "requests on the busiest engine": lambda runs: f"{mean(run.busiest for run in runs):.0%}",
        "fewest blocks evicted": lambda runs: f"{min(run.evicted for run in runs):,}",
    }
    return "\n".join(_table(title, cell, results) for title, cell in cells.items())


def _cached(run: Result) -> float:
    return run.cached_tokens / run.prompt_tokens


def _mean_and_range(runs: Sequence[Result]) -> str:
    shares = [100 * _cached(run) for run in runs]
    return f"{mean(shares):.1f} ({min(shares):.0f}-{max(shares):.0f})"


def _table(title: str, cell: Callable[[Sequence[Result]], str], results: Results) -> str:
    routers, workloads = (list(dict.fromkeys(names)) for names in zip(*results, strict=True))
    lines = [f"| {' | '.join([title, *workloads])} |", "|---|" + "--:|" * len(workloads)]
    for router in routers:
        row = [cell(runs) if (runs := results[router, name]) else "cannot" for name in workloads]
        lines.append(f"| {' | '.join([router, *row])} |")
    return "\n".join(lines) + "\n"
