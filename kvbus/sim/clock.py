"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any, Protocol


class Timer(Protocol):
    """What a scheduler needs from a clock, whether that is simulated or real."""

    @property
    def now(self) -> float: ...
    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None: ...
    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None: ...


class Clock:
    """Runs scheduled actions in order of time. Actions at the same time run in the order of scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heappush(self._due, (when, next(self._order), action, arguments))

    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + delay, action, *arguments)

    def step(self, limit: float) -> bool:
        """Run the next action, unless it falls after `limit`."""
        if self._due[0][0] > limit:
            self.now = limit
            return False
        self.now, _, action, arguments = heappop(self._due)
        action(*arguments)
        return True
