from typing import Annotated

from typer import Argument, Option

from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Bus


def run(
    worker: Annotated[str, Argument(help="A worker's name, or an engine's for all its ranks.")],
    undo: Annotated[bool, Option("--undo", help="Let routers send it requests again.")] = False,
    bus: Bus = DEFAULT_ADDRESS,
) -> None:
    """Tell every router to send a worker no new requests.

    Example: kvbus drain gpu-1:8000
    """
    import asyncio

    from kvbus.cli.outcomes import print_outcomes
    from kvbus.cli.process import bus_access, bus_address
    from kvbus.consumer.control import drain
    from kvbus.net.access import secret_from_environment

    outcomes = asyncio.run(
        drain(bus_address(bus), bus_access(), worker, drained=not undo, secret=secret_from_environment())
    )
    print_outcomes(outcomes, "no longer drained" if undo else "drained")
