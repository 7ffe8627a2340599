from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from kvbus.base.errors import KvbusError

if TYPE_CHECKING:
    from rich.console import Console

    from kvbus.tools.recordings.score import Score

_ROWS = 6


def run(
    fleet: Annotated[
        bool,
        Option("--fleet", help="Run simulated engines, a router and agents until stopped, to show its page."),
    ] = False,
    port: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="NUMBER", help="That router's port. [default: a free one]"),
    ] = None,
) -> None:
    """Play recorded engine traffic through a real bridge, and show each answer beside the engine's.

    Example: kvbus demo --fleet
    """
    if port and not fleet:
        raise KvbusError("--port is that of the fleet's router; give --fleet too")
    if fleet:
        _run_fleet(port)
    else:
        _play_recordings()


def _run_fleet(port: int | None) -> None:
    from kvbus.cli.process import serve, start_logs
    from kvbus.cli.routing import RoutingOptions
    from kvbus.net.listening import free_ports
    from kvbus.router.service import RouterConfig
    from kvbus.tools.demo_fleet import fleet

    def configure(engines: list[str]) -> RouterConfig:
        first_port = free_ports(3)  # a bus takes two
        options = RoutingOptions(
            workers=engines,
            bus=[f"tcp://127.0.0.1:{first_port + 1}"],
            tenant_header=fleet.TENANT_HEADER,
            unready=0.0,
            grace=1.0,
        )
        return RouterConfig(
            routing=options.assemble("router"),
            address=(options.host, port or first_port),
            admin_address=None,
            tls=None,
            admin_routes=[],
            timeout=60.0,
        )

    def announce(url: str) -> None:
        print(
            "A real router now stands between four simulated engines and four teams of made-up agents.\n"
            "Some of their prompts keep changing, the caches are a little too small, and one engine restarts.\n\n"
            f"  The page:   {url}/ui\n"
            f"  A summary:  kvbus report {url}\n\n"
            "Press Ctrl-C to stop.",
            flush=True,
        )

    start_logs("text", "error")  # the restarts are meant, so they need no warning
    serve(fleet.run(configure, announce))


def _play_recordings() -> None:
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
    console.print("\nTo watch a router explain its cache misses in your browser, run: kvbus demo --fleet")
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
