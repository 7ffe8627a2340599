import sys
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

    from kvbus.cli.process import bus_access, bus_address
    from kvbus.consumer.control import reset

    if adapter == "":
        raise KvbusError("--adapter is empty; name one, or leave it out to clear the whole worker")
    outcomes = asyncio.run(reset(bus_address(bus), bus_access(), worker, adapter))
    for outcome in outcomes:
        if not outcome.error:
            print(f"{outcome.worker}: cleared{f' of the adapter {adapter}' if adapter else ''}")
    for warning in dict.fromkeys(line for outcome in outcomes for line in outcome.warning.splitlines()):
        print(f"kvbus: {warning}", file=sys.stderr)
    if failed := [outcome for outcome in outcomes if outcome.error]:
        raise KvbusError(f"{', '.join(outcome.worker for outcome in failed)}: {failed[0].error}")
