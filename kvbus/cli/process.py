"""What the long-running commands share: logs, signals and the hash secret."""

import asyncio
import logging
import os
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any


def hash_secret() -> bytes:
    return os.environb.get(b"KVBUS_SECRET", b"")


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
