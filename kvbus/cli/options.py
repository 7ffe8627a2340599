"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Bus = Annotated[str, Option(metavar="ADDRESS", help="The bus: tcp://HOST:PORT or nats://HOST:PORT.")]
Engines = Annotated[
    list[str] | None,
    Argument(
        metavar="[ENGINE=URL]...",
        help="Engines, by their URLs. Settings may follow, as in ENGINE=URL,events=5567,replay=5568. "
        "On Kubernetes, give ENGINE=pool:NAME or ENGINE=pods:SELECTOR:PORT.",
    ),
]
Config = Annotated[Path | None, Option(metavar="FILE", help="A bridge's TOML file of workers and settings.")]
Checkpoint = Annotated[
    Path | None,
    Option(metavar="DIR", help="Keep what the bridge knows here, so that a restart does not lose it."),
]
Prompts = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="Hot prompts or requests, as JSON Lines, that engines may have cached earlier."
    ),
]
LogFormat = Annotated[str, Option(metavar="text|json", help="With json, each log line is one object.")]
LogLevel = Annotated[
    str, Option(metavar="debug|info|warning|error", help="Log only messages of this level and above.")
]
Poll = Annotated[
    bool,
    Option(
        "--poll", help="Read an engine that is polled. This takes its events away from any running bridge."
    ),
]
