"""Waits for a change that comes over the network, and that nothing signals."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

_POLL_INTERVAL = 0.01  # seconds


async def wait_until(condition: Callable[[], object], seconds: float) -> None:
    """Return once the condition holds, or after this long. The caller looks to see which it was."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(_POLL_INTERVAL)
