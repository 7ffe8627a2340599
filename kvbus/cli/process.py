"""What the long-running commands share: logs, signals and the bus."""

import asyncio
import json
import logging
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from kvbus import bus
from kvbus.base.errors import KvbusError
from kvbus.net import access, addresses

_LOG_LEVELS = ("debug", "info", "warning", "error")


def bus_access() -> access.Access:
    """The checked credentials from the environment, for a command that consumes the stream."""
    keys = access.Access.from_environment()
    access.check(keys, bridge=False)
    return keys


def bus_address(given: str) -> str:
    try:
        return bus.parse_address(given)
    except ValueError as error:
        raise KvbusError(f"--bus {addresses.without_login(given)!r} {error}") from None


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logs(log_format: str, log_level: str = "info") -> None:
    """Send logs to standard error, as --log-format and --log-level say. A bad value is a KvbusError."""
    formatters = {
        "text": logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"),
        "json": _JsonLines(),
    }
    if log_format.lower() not in formatters:
        raise KvbusError(f"--log-format {log_format!r} is unknown; use text or json")
    handler = logging.StreamHandler()
    handler.setFormatter(formatters[log_format.lower()])
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    if log_level.lower() not in _LOG_LEVELS:
        raise KvbusError(f"--log-level {log_level!r} is unknown; use debug, info, warning or error")
    handler.setLevel(log_level.upper())
    # Libraries stay at warnings even with debug, as their debug messages can quote requests.
    logging.getLogger("kvbus").setLevel(log_level.upper())


def complain(error: KvbusError) -> None:
    """Report the error that ends a command: as a JSON log line if it logs JSON, and otherwise as text."""
    if any(isinstance(handler.formatter, _JsonLines) for handler in logging.root.handlers):
        logging.getLogger("kvbus").error("%s", error)
    else:
        print(f"kvbus: {error}", file=sys.stderr)


def serve(work: Coroutine[Any, Any, None]) -> None:
    """Run until SIGINT or SIGTERM, which cancel `work` so that it can tidy up."""
    with suppress(ValueError, OSError):  # each worker takes several descriptors
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def supervise() -> None:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task
        logging.getLogger("kvbus").info("stopped")

    import uvloop

    uvloop.run(supervise())
