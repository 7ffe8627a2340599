"""Real time, for a scheduler."""

import asyncio
from collections.abc import Callable
from typing import Any


class WallClock:
    """Runs scheduled actions on the event loop that was running when it was made."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    @property
    def now(self) -> float:
        return self._loop.time() * 1000

    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        self._loop.call_at(when / 1000, action, *arguments)

    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        self._loop.call_later(delay / 1000, action, *arguments)
