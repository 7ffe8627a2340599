"""`kvbus top`: a table with a row for each worker."""

from collections.abc import Sequence
from time import monotonic

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from kvbus.base.printing import printable
from kvbus.base.terms import LIVE, EngineLoad, TierMatch
from kvbus.consumer.bus_listener import BusListener, listen
from kvbus.net.access import Access
from kvbus.tools.monitor.rows import HeartbeatTracker, WorkerRow

_REDRAW_INTERVAL = 0.5
_LONGEST_WAIT_FOR_RATES = 3.0


async def top(address: str, access: Access, *, secret: bytes, once: bool, as_json: bool) -> None:
    """Redraw the table until cancelled. With `once` or `as_json`, or in a pipe, print it once."""
    console, tracker = Console(highlight=False), HeartbeatTracker()
    async with listen(address, access, secret) as listener:
        if console.is_terminal and not (once or as_json):
            with Live(console=console, auto_refresh=False, screen=True) as live:
                while True:
                    rows = await _watch(listener, tracker, _REDRAW_INTERVAL)
                    live.update(draw(rows, listener.problem), refresh=True)
        deadline = monotonic() + _LONGEST_WAIT_FOR_RATES
        rows = await _watch(listener, tracker, _REDRAW_INTERVAL)
        while any(row.batches_per_second is None for row in rows) and monotonic() < deadline:
            rows = await _watch(listener, tracker, 0)
        problem = listener.problem
    if as_json:
        print(msgspec.json.encode(rows).decode())
    else:
        console.width = console.width if console.is_terminal else 1000
        console.print(draw(rows, problem))


async def _watch(listener: BusListener, tracker: HeartbeatTracker, seconds: float) -> list[WorkerRow]:
    end = monotonic() + seconds
    while True:
        for message in await listener.take():
            tracker.add(message, monotonic())
        if monotonic() >= end:
            return tracker.rows(monotonic())


def draw(rows: Sequence[WorkerRow], problem: str | None) -> Group:
    """Tiers and load are left out if no worker has any, and each reason is given once, under the table."""
    tiers = [tier for tier in TierMatch._fields if tier == "gpu" or any(row.blocks[tier] for row in rows)]
    reasons = {reason: n for n, reason in enumerate(dict.fromkeys(r for row in rows for r in row.reasons), 1)}
    loads = ("run", "wait", "kv") if any(row.load for row in rows) else ()
    titles = (*tiers, *loads, "batch/s", "idle", "lag", "gaps", "lost")
    figures = [Column(title, justify="right") for title in titles]
    names = Column("worker", overflow="fold")
    table = Table(names, "engine", "state", "accuracy", *figures, box=None, padding=(0, 1, 0, 0))
    for row in rows:
        accuracy = row.accuracy + "".join(f" [{reasons[reason]}]" for reason in row.reasons)
        state = row.state + ", drained" * row.drained + ", asleep" * row.asleep
        cells = [row.worker, row.engine, state, accuracy, *(f"{row.blocks[tier]:,}" for tier in tiers)]
        cells += _load_cells(row.load) if loads else []
        cells += ["-" if row.batches_per_second is None else f"{row.batches_per_second:,.1f}"]
        cells += [_duration(row.idle_ms), _duration(row.lag_ms), str(row.gaps), str(row.losses)]
        style = "red" if row.state != LIVE else "yellow" if row.reasons else ""
        table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    notes = [f"[{number}] {reason}" for reason, number in reasons.items()]
    if problem or not rows:
        notes.append(problem or "No worker is on this bus. The bridge's log says why.")
    return Group(table, *(Text(printable(note)) for note in notes))


def _load_cells(load: EngineLoad | None) -> list[str]:
    if not load:
        return ["-"] * 3
    return [str(load.running), str(load.waiting), "-" if load.kv_used is None else f"{load.kv_used:.0%}"]


def _duration(milliseconds: int | None) -> str:
    if milliseconds is None:
        return "-"
    for unit, size in (("h", 3_600_000), ("m", 60_000), ("s", 1000)):
        if milliseconds >= size:
            return f"{milliseconds // size}{unit}"
    return f"{milliseconds}ms"
