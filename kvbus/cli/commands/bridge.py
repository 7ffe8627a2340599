import signal
from typing import Annotated

from typer import Option

from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Checkpoint, Config, Engines, LogFormat, LogLevel, Prompts


def run(
    workers: Engines = None,
    config: Config = None,
    bus: Annotated[
        str | None,
        Option(metavar="ADDRESS", help=f"tcp://HOST:PORT or nats://HOST:PORT. [default: {DEFAULT_ADDRESS}]"),
    ] = None,
    metrics: Annotated[
        str | None,
        Option(
            metavar="[HOST:]PORT", help="Serve /metrics, /health and /ready. A port alone is on loopback."
        ),
    ] = None,
    checkpoint: Checkpoint = None,
    prompts: Prompts = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Turn engines' KV events into the canonical stream.

    Example: kvbus bridge ENGINE=http://gpu-1:8000
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload

    from kvbus.bridge.config import load
    from kvbus.bridge.daemon import Bridge
    from kvbus.cli.process import serve, start_logs
    from kvbus.net.reloading import reload_on_sighup

    start_logs(log_format, log_level)
    bridge = Bridge(load(config, workers or (), bus, metrics=metrics, checkpoint=checkpoint, prompts=prompts))

    async def run_bridge() -> None:
        reload_on_sighup([bridge.reload])
        await bridge.run()

    serve(run_bridge())
