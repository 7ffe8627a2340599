from typing import TYPE_CHECKING

from typer import Exit

from kvbus.base.errors import KvbusError

if TYPE_CHECKING:
    from rich.console import Console

    from kvbus.tools.recordings.score import Score

_ROWS = 6


def run() -> None:
    """Play recorded engine traffic through a real bridge, and show each answer beside the engine's.

    Example: kvbus demo
    """
    import asyncio

    from rich.console import Console

    from kvbus.plugin.registry import installed
    from kvbus.tools.recordings.demo import play
    from kvbus.tools.recordings.format import Recording

    paths = [path for engine in installed().added.values() for path in engine.demos()]
    if not paths:
        raise KvbusError(
            "the demo's recordings come with the engine plugins, and none is installed. "
            "In a kvbus checkout, install one: pip install './plugins/NAME[bridge]'"
        )
    console = Console(markup=False, highlight=False)
    console.print("recorded engine -> socket -> bridge -> ZMQ bus -> consumer -> match()")
    equal = expected = probes = 0
    for path in paths:
        score = asyncio.run(play(Recording.open(path)))
        _show(console, score)
        equal += score.equal_to_engine
        expected += score.exact
        probes += len(score.answers)
    console.print(f"\n{equal} of {probes} answers are exact.", style="bold")
    if equal < expected == probes:
        console.print(f"The other {probes - equal} are too high, and kvbus said that they might be.")
    raise Exit(int(expected < probes))


def _show(console: "Console", score: "Score") -> None:
    from rich.box import SIMPLE_HEAD
    from rich.table import Column, Table

    header = score.recording.header
    console.print(f"\n{header.engine} {header.version}: {header.about}", style="bold")
    console.print(f"Origin: {header.origin}", style="dim")
    figures = [Column(title, justify="right") for title in ("prompt", "engine", "kvbus")]
    table = Table("adapter", "salt", *figures, box=SIMPLE_HEAD, show_edge=False)
    for number in _probes_to_show(score):
        probe = score.probes[number]
        counts = (len(probe.tokens), probe.cached_tokens, score.answers[number])
        table.add_row(probe.adapter or "-", probe.salt or "-", *map(str, counts))
    console.print(table)
    console.print(f"{score.equal_to_engine} of {len(score.answers)} exact; accuracy {score.accuracy}")
    for reason in score.reasons:
        console.print(f"  {reason}", style="dim")


def _probes_to_show(score: "Score") -> list[int]:
    """A few probes: any where the answers differ, a hit for each adapter and salt, and then an even spread."""
    probes, answers = score.probes, score.answers
    differing = [n for n, probe in enumerate(probes) if answers[n] != probe.cached_tokens][:2]
    hits = {(probe.adapter, probe.salt): n for n, probe in enumerate(probes) if answers[n]}
    spread = range(len(probes) - 1, 0, -max(len(probes) // _ROWS, 1))
    return sorted(list(dict.fromkeys([*differing, *hits.values(), *spread]))[:_ROWS])
