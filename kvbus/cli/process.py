"""What the long-running commands share: logs, signals and the hash secret."""

import asyncio
import logging
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from kvbus import access, addresses, bus
from kvbus.errors import KvbusError


def hash_secret() -> bytes:
    return access.secret_from_environment("KVBUS_SECRET")


def bus_access() -> access.Access:
    """For a command that consumes the stream."""
    keys = access.Access.from_environment()
    access.check(keys, bridge=False)
    return keys


def bus_address(given: str) -> str:
    try:
        return bus.parse_address(given)
    except ValueError as error:
        raise KvbusError(f"--bus {addresses.without_login(given)!r} {error}") from None


def serve(work: Coroutine[Any, Any, None]) -> None:
    """Run until SIGINT or SIGTERM, which cancel `work` so that it can tidy up."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("kvbus").setLevel(logging.INFO)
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

    asyncio.run(supervise())
