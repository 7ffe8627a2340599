from typing import Annotated

from typer import Option

from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Bus


def run(
    bus: Bus = DEFAULT_ADDRESS,
    worker: Annotated[
        str | None, Option(metavar="NAME", help="Only this worker, or this engine's ranks.")
    ] = None,
    heartbeats: Annotated[
        bool, Option("--heartbeats", help="Show every heartbeat, not just each worker's first.")
    ] = False,
    count: Annotated[int | None, Option(min=1, metavar="NUMBER", help="Stop after this many lines.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, with the hashes.")] = False,
) -> None:
    """Print the stream as it comes.

    Example: kvbus tail --worker gpu-1:8000 --json
    """
    from kvbus.cli.process import bus_access, bus_address, serve
    from kvbus.net.access import secret_from_environment
    from kvbus.tools.monitor.tail import tail

    serve(
        tail(
            bus_address(bus),
            bus_access(),
            secret=secret_from_environment(),
            worker=worker,
            heartbeats=heartbeats,
            count=count,
            as_json=as_json,
        )
    )
