"""Waits on conditions, so that nothing has to sleep for a fixed time."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import Any

PATIENCE = 30
START_PATIENCE = 100  # for a program to start, which takes seconds of CPU where no bytecode is cached


def until(
    condition: Callable[[], Any],
    what: str | Callable[[], object] = "the condition",
    timeout: float = PATIENCE,
    pause: float | None = None,
) -> Any:
    """Poll until `condition()` is true, and give its value. A benchmark may fix the `pause` between polls."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"timed out waiting for {what() if callable(what) else what}"
        # On a busy machine, polling without a pause takes the CPU from the process that is awaited.
        time.sleep(pause or min(0.001 + waited / 50, 0.05))
    return value


async def until_async(condition: Callable[[], Any]) -> Any:
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.001)
    return value


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def caught_up(index: Any, worker: str, batches: int) -> Any:
    """Wait until the consumer has all that the bridge made of the worker's first `batches` batches."""

    def done() -> Any:
        status = index.workers().get(worker)
        return status and status.state == "live" and status.counters.get("batches") == batches and status

    return until(done, lambda: f"{batches} batches of {worker}: {index.workers().get(worker)}")


def while_live(index: Any, worker: str, ask: Callable[[], Any]) -> Any:
    """Return what `ask` gives while the worker is live.

    On a loaded machine the bridge or this process may pause, which rightly hides the worker for a moment.
    """

    def is_live() -> Any:
        status = index.workers().get(worker)
        return status and status.state == "live"

    def attempt() -> Any:
        was_live, answer = is_live(), ask()
        return was_live and is_live() and [answer]

    return until(attempt, lambda: f"{worker} to be live: {index.workers().get(worker)}")[0]
