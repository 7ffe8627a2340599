from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvbus.bus import DEFAULT_ADDRESS


def run(
    workers: Annotated[
        list[str] | None, Argument(metavar="[ENGINE=URL]...", help="Engines to follow.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of workers and settings.")
    ] = None,
    bus: Annotated[
        str | None,
        Option(metavar="ADDRESS", help=f"tcp://HOST:PORT or nats://HOST:PORT. [default: {DEFAULT_ADDRESS}]"),
    ] = None,
) -> None:
    """Turn engines' KV events into the canonical stream.

    Example: kvbus bridge ENGINE=http://gpu-1:8000
    """
    from kvbus.bridge.config import load
    from kvbus.bridge.daemon import Bridge
    from kvbus.cli.process import serve

    serve(Bridge(load(config, workers or (), bus)).run())
