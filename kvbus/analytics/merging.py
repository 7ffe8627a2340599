"""Adds up the reports of several routers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from kvbus.analytics.report import (
    CAUSES,
    CurvePoint,
    Period,
    PromptChange,
    Queue,
    Report,
    Totals,
    Waits,
    WorkerLoad,
    WorkerTotals,
)

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_COUNTS = tuple(name for name in Totals.__struct_fields__ if name not in ("misses", "curve"))


def merge(reports: Sequence[Report]) -> Report:
    """One report for one or more routers of the same fleet. The fleet's size is counted once."""
    reports = sorted(reports, key=lambda report: report.end)
    period_seconds = max(report.period_seconds for report in reports)
    return Report(
        **sum_of_totals(reports),
        source=reports[0].source,
        routers=sum(report.routers for report in reports),
        start=min(report.start for report in reports),
        end=reports[-1].end,
        capacity_tokens=max(report.capacity_tokens for report in reports),
        models=_by_name([report.models for report in reports], lambda each: Totals(**sum_of_totals(each))),
        workers=_by_name([report.workers for report in reports], _worker),
        tenants=_by_name([report.tenants for report in reports], lambda each: Totals(**sum_of_totals(each))),
        period_seconds=period_seconds,
        history=in_periods((period for report in reports for period in report.history), period_seconds),
        changes=_changes(change for report in reports for change in report.changes),
        queue=Queue(
            **_waits([report.queue for report in reports]),
            waiting=sum(report.queue.waiting for report in reports),
            tenants=_by_name(
                [report.queue.tenants for report in reports], lambda each: Waits(**_waits(each))
            ),
        ),
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
    )


def in_periods(history: Iterable[Period], seconds: float) -> list[Period]:
    """Join periods into longer ones, each of which starts at a multiple of `seconds`."""
    counts = [name for name in Period.__struct_fields__ if name != "start"]
    groups = _grouped(history, lambda period: period.start // seconds * seconds)
    return [Period(start=start, **_sums(groups[start], counts)) for start in sorted(groups)]


def sum_of_totals(parts: Sequence[Totals]) -> dict[str, Any]:
    """The fields of a `Totals` for all the parts' requests."""
    points = _grouped((point for part in parts for point in part.curve), lambda point: point.scale)
    return {
        **_sums(parts, _COUNTS),
        "misses": {cause: sum(part.misses.get(cause, 0) for part in parts) for cause in CAUSES},
        "curve": [_point(points[scale]) for scale in sorted(points)],
    }


def _point(points: Sequence[CurvePoint]) -> CurvePoint:
    sums = _sums(points, ("prompt_tokens", "cached_tokens"))
    return CurvePoint(
        scale=points[0].scale,
        capacity_tokens=max(point.capacity_tokens for point in points),
        hit_rate=sums["cached_tokens"] / max(sums["prompt_tokens"], 1),
        **sums,
    )


def _worker(parts: Sequence[WorkerTotals]) -> WorkerTotals:
    """The worker's state is that of the latest report, and its load is what all the routers have booked."""
    statuses = [part.status for part in parts if part.status]
    load = WorkerLoad(**_sums([status.load for status in statuses], WorkerLoad.__struct_fields__))
    return WorkerTotals(**sum_of_totals(parts), status=replace(statuses[-1], load=load) if statuses else None)


def _changes(changes: Iterable[PromptChange]) -> list[PromptChange]:
    places = _grouped(changes, lambda change: (change.model, change.tenant, change.part, change.message))
    added = [
        replace(same[0], offset=min(each.offset for each in same), **_sums(same, ("requests", "tokens")))
        for same in places.values()
    ]
    return sorted(added, key=lambda change: -change.tokens)


def _waits(parts: Sequence[Waits]) -> dict[str, Any]:
    return {
        **_sums(parts, ("requests", "seconds")),
        "longest_seconds": max(part.longest_seconds for part in parts),
        "reasons": dict(sum((Counter(part.reasons) for part in parts), Counter[str]())),
    }


def _by_name(tables: Sequence[Mapping[str, T]], add: Callable[[Sequence[T]], T]) -> dict[str, T]:
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: add([table[name] for table in tables if name in table]) for name in names}


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _sums(parts: Sequence[object], names: Iterable[str]) -> dict[str, Any]:
    return {name: sum(getattr(part, name) for part in parts) for name in names}
