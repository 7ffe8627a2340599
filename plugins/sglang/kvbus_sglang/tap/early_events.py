"""Lets the tap read the engine's events before their batch leaves, without changing what is published."""

from collections.abc import Callable
from typing import Any


class EarlyEvents:
    """Holds the events that the tap has taken from the engine's queue, until the scheduler asks for them.

    The engine has to build them anyway, so a hash that is read from one costs next to nothing.
    """

    def __init__(self, take_events: Callable[[], list[Any]]) -> None:
        self._take_events = take_events
        self._held: list[Any] = []

    def last_stored_page(self) -> int:
        """Return the hash of the page that was last stored on the device. There must be one in the queue."""
        events = self._take_events()
        self._held += events
        for event in reversed(events):
            if type(event).__name__ == "BlockStored" and event.medium == "GPU":
                return int(event.block_hashes[-1])
        raise LookupError

    def take_all(self) -> list[Any]:
        """Return every event since the last call, in order."""
        events, self._held = self._held + self._take_events(), []
        return events
