"""Options that several commands share."""

from typing import Annotated

from typer import Option

from kvbus.bus import DEFAULT_ADDRESS as DEFAULT_BUS

__all__ = ["DEFAULT_BUS", "Bus"]

Bus = Annotated[
    str, Option(metavar="ADDRESS", envvar="KVBUS_BUS", help="The bus: tcp://HOST:PORT or nats://HOST:PORT.")
]
