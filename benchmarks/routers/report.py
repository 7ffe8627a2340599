"""Turns the runs' records into tables."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

_WARM_UP = 0.25  # the share of a run that is not scored
# A request is within the target if it has these, in seconds.
_FIRST_TOKEN = 2.0
_MEAN_GAP = 0.4  # between the later tokens

_COLUMNS = {
    "hits": ("cached, %", ".0f"),
    "first": ("mean TTFT, ms", ".0f"),
    "first_p99": ("p99 TTFT, s", ".1f"),
    "longest": ("longest TTFT, s", ".1f"),
    "end": ("mean answer, ms", ".0f"),
    "on_target": ("within the target, %", ".0f"),
    "served": ("served", ".0f"),
}


def _figures(run: dict) -> dict[str, float]:
    scored = [record for record in run["records"] if record["at"] >= _WARM_UP * run["seconds"]]
    done = [record for record in scored if "end" in record]
    firsts = sorted(record["first"] for record in done)
    return {
        "hits": 100 * sum(record["cached"] for record in done) / sum(record["tokens"] for record in done),
        "first": 1000 * fmean(firsts),
        "first_p99": firsts[int(0.99 * len(firsts))],
        "longest": max(record.get("first", 0) for record in run["records"]),
        "end": 1000 * fmean(record["end"] for record in done),
        "on_target": 100 * sum(map(_is_on_target, done)) / len(scored),
        "served": len(done),
    }


def _is_on_target(record: dict) -> bool:
    decoding = record["end"] - record["first"]
    return record["first"] <= _FIRST_TOKEN and decoding <= _MEAN_GAP * (record["output"] - 1)


def tables(runs: Sequence[dict]) -> str:
    """A cell has the figure of each seed."""
    by_load: dict = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: run["seed"]):
        by_load[f"{run['workload']}, {run['load']}"][run["router"]].append(_figures(run))
    lines = []
    for load, routers in by_load.items():
        lines += ["", f"| {load} | {' | '.join(title for title, _ in _COLUMNS.values())} |"]
        lines.append("|---|" + "--:|" * len(_COLUMNS))
        for router, seeds in routers.items():
            cells = (
                " / ".join(format(seed[key], form) for seed in seeds) for key, (_, form) in _COLUMNS.items()
            )
            lines.append(f"| {router} | {' | '.join(cells)} |")
    return "\n".join(lines)


def doubts(runs: Sequence[dict]) -> str:
    """What would make the tables untrustworthy."""
    failed = sum("end" not in record for run in runs for record in run["records"])
    lag = max(1000 * fmean(record["late"] for record in run["records"]) for run in runs)
    return (
        f"{failed} requests failed. In the worst run, the client woke {lag:.1f} ms late on average; "
        "over 8 ms means that the machine was too busy."
    )
