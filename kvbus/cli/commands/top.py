from typing import Annotated

from typer import Option

from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Bus


def run(
    bus: Bus = DEFAULT_ADDRESS,
    once: Annotated[bool, Option("--once", help="Print one table, as it does in a pipe.")] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print one list, with an object for each worker.")
    ] = False,
) -> None:
    """Show a live table of the workers on a bus.

    Example: kvbus top --bus nats://127.0.0.1:4222
    """
    from kvbus.cli.process import bus_access, bus_address, serve
    from kvbus.net.access import secret_from_environment
    from kvbus.tools.monitor.top import top

    serve(top(bus_address(bus), bus_access(), secret=secret_from_environment(), once=once, as_json=as_json))
