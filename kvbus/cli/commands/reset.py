from typing import Annotated

from typer import Argument, Option

from kvbus.base.errors import KvbusError
from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Bus


def run(
    worker: Annotated[str, Argument(help="A worker's name, or an engine's for all its ranks.")],
    adapter: Annotated[str | None, Option(help="Clear only this adapter's blocks.")] = None,
    bus: Bus = DEFAULT_ADDRESS,
) -> None:
    """Tell the bridge that a worker's cache is empty, when its engine has not said so.

    Example: kvbus reset gpu-1:8000 --adapter sql-lora
    """
    import asyncio

    from kvbus.cli.outcomes import print_outcomes
    from kvbus.cli.process import bus_access, bus_address
    from kvbus.consumer.control import reset
    from kvbus.net.access import secret_from_environment

    if adapter == "":
        raise KvbusError("--adapter is empty; name one, or leave it out to clear the whole worker")
    outcomes = asyncio.run(
        reset(bus_address(bus), bus_access(), worker, adapter, secret=secret_from_environment())
    )
    print_outcomes(outcomes, f"cleared of the adapter {adapter}" if adapter else "cleared")
