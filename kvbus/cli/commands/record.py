from pathlib import Path
from typing import Annotated

from typer import Option

from kvbus.cli.options import Config, Engines, LogLevel, Poll


def run(
    output: Annotated[Path, Option(metavar="FILE", help="A new file. It is gzipped if it ends in .gz.")],
    workers: Engines = None,
    config: Config = None,
    worker: Annotated[str | None, Option(metavar="NAME", help="Which engine, if there are several.")] = None,
    rank: Annotated[int | None, Option(metavar="NUMBER", help="Which rank. Default: the first.")] = None,
    seconds: Annotated[
        float | None,
        Option(
            min=0, max=1e9, metavar="NUMBER", help="How long to record live events. Default: until Ctrl-C."
        ),
    ] = None,
    poll: Poll = False,
    log_level: LogLevel = "info",
) -> None:
    """Save an engine's native events for `kvbus verify`. They hold prompt tokens.

    Example: kvbus record ENGINE=http://gpu-1:8000 --output events.jsonl.gz --seconds 60
    """
    from kvbus.bridge.config import load
    from kvbus.cli.process import serve, start_logs
    from kvbus.tools.recordings.record import choose, record

    start_logs("text", log_level)
    engine = choose(load(config, workers or ()).instances, worker)
    serve(record(engine, output, rank=rank, poll=poll, seconds=seconds))
