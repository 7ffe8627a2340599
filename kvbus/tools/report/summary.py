"""Prints a report, or an audit's findings, for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table

from kvbus.analytics.audit.findings import Findings
from kvbus.analytics.report import PromptChange, Report, Totals
from kvbus.analytics.wording import (
    CAUSE_WORDS,
    CURVE_LIMIT,
    PART_WORDS,
    SET_ASIDE_WORDS,
    WASTE_WORDS,
    Explanation,
)
from kvbus.base.printing import printable

CauseName = TypeVar("CauseName", bound=str)

_MOST_ROWS = 10
_SCALES = (0.25, 0.5, 1, 2, 4, 8)
_WIDTH_OF_A_PIPE = 200  # so that a name in a file or a pipe stays on one line


def show(figures: Report | Findings) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_PIPE
    if isinstance(figures, Report):
        _show_report(console, figures)
    else:
        _show_findings(console, figures)
    for note in figures.notes:
        console.print(f"\n{printable(note)}", style="dim")


def _show_report(console: Console, report: Report) -> None:
    origins = {
        "router": f"{report.routers} routers" if report.routers > 1 else "1 router",
        "trace": "a trace",
        "replay": "a replay, which is simulated",
    }
    span = _duration(report.end - report.start)
    console.print(f"{report.requests:,} requests in {span}, from {origins[report.source]}.")
    if not report.prompt_tokens:
        console.print("No request has been counted yet.")
        return
    prompt = report.prompt_tokens
    console.print(
        f"Hit rate {_percent(report.cached_tokens, prompt)}: the cache gave {report.cached_tokens:,} of "
        f"{prompt:,} prompt tokens. The best possible is {_percent(report.best_cached_tokens, prompt)}.",
        style="bold",
    )
    _show_causes(console, "missed because", report.misses, CAUSE_WORDS)
    changes = [
        (_place(each), f"{each.offset:,}", f"{each.requests:,}", f"{each.tokens:,}")
        for each in report.changes
    ]
    _show_table(console, ("prompt changed in", "from token", "requests", "tokens lost"), changes)
    sizes = [
        (
            "today" if point.scale == 1 else f"{point.scale:g}x",
            f"{point.capacity_tokens:,}",
            f"{point.hit_rate:.1%}",
        )
        for point in report.curve
        if point.scale in _SCALES
    ]
    _show_table(console, ("cache size", "tokens", "hit rate"), sizes)
    if sizes:
        console.print(f"\nThese are the rates of one shared cache. {CURVE_LIMIT}")
    if len(report.models) > 1:
        _show_totals(console, "model", report.models)
    _show_totals(console, "tenant", report.tenants)
    _show_totals(console, "worker", report.workers)
    if (queue := report.queue).requests:
        console.print(
            f"\n{queue.requests:,} requests waited in the queue, for {queue.seconds / queue.requests:.2f} s "
            f"on average and {queue.longest_seconds:.2f} s at most."
        )


def _show_findings(console: Console, findings: Findings) -> None:
    computed = findings.computed_tokens
    again = sum(findings.computed_again.values())
    console.print(f"The workers on the bus computed {computed:,} tokens in {_duration(findings.seconds)}.")
    if computed:
        console.print(
            f"{again:,} of them ({_percent(again, computed)}) had been computed before.", style="bold"
        )
    _show_causes(console, "computed again because", findings.computed_again, WASTE_WORDS)
    workers = [
        (name, *(f"{tokens:,}" for tokens in (worker.computed_tokens, *worker.computed_again.values())))
        for name, worker in sorted(findings.workers.items(), key=lambda pair: -pair[1].computed_tokens)
    ]
    _show_table(console, ("worker", "computed", *findings.computed_again), workers)
    set_aside = [
        (SET_ASIDE_WORDS[why], f"{tokens:,}") for why, tokens in findings.set_aside.items() if tokens
    ]
    _show_table(console, ("set aside", "tokens"), set_aside)


def _show_causes(
    console: Console, title: str, tokens: Mapping[CauseName, int], words: Mapping[CauseName, Explanation]
) -> None:
    causes = sorted((cause for cause in tokens if tokens[cause]), key=lambda cause: -tokens[cause])
    total = sum(tokens.values())
    rows = [
        (f"{words[each].title} ({each})", f"{tokens[each]:,}", _percent(tokens[each], total))
        for each in causes
    ]
    _show_table(console, (title, "tokens", "share"), rows)
    if largest := next((words[cause] for cause in causes if words[cause].remedy), None):
        console.print(f"\nThe largest cause that you can fix: {largest.title.lower()}. {largest.remedy}")


def _show_totals(console: Console, title: str, totals: Mapping[str, Totals]) -> None:
    rows = [
        (
            name,
            f"{each.requests:,}",
            f"{each.prompt_tokens:,}",
            _percent(each.cached_tokens, each.prompt_tokens),
        )
        for name, each in sorted(totals.items(), key=lambda pair: -pair[1].prompt_tokens)
    ]
    _show_table(console, (title, "requests", "prompt tokens", "hit rate"), rows)


def _show_table(console: Console, titles: Sequence[str], rows: Sequence[Iterable[str]]) -> None:
    """The first column has names, and the others have figures."""
    if not rows:
        return
    figures = [Column(title, justify="right", no_wrap=True) for title in titles[1:]]
    table = Table(Column(titles[0], overflow="fold"), *figures, box=SIMPLE_HEAD, show_edge=False)
    for row in rows[:_MOST_ROWS]:
        table.add_row(*map(printable, row))
    console.print()
    console.print(table)
    if len(rows) > _MOST_ROWS:
        console.print(f" and {len(rows) - _MOST_ROWS:,} more, which --html and --json show", style="dim")


def _place(change: PromptChange) -> str:
    part = PART_WORDS[change.part] + ("" if change.message is None else f" {change.message}")
    whose = ", ".join(filter(None, (change.model, change.tenant)))  # a trace names neither
    return f"{part} ({whose})" if whose else part


def _percent(part: int, total: int) -> str:
    return f"{part / total:.1%}" if total else "-"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(max(seconds, 0), 1e12))))
