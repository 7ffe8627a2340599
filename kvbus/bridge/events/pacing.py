"""Decides when the bridge may next read its engines' sockets, or publish its changes."""

_SMALL = 4096  # bytes
_INTERVAL = 0.005  # seconds that each small step uses up
_BURST = 4  # small steps that may follow each other at once


class Pacing:
    """Changes are handled at once, unless they keep coming a few blocks at a time, as they do during decoding.

    Every wake-up has a fixed cost in the bridge, and every flush has one in each consumer too. A large step is worth
    that. Small ones are limited in rate, so that each takes in more.
    """

    def __init__(self) -> None:
        self._next_at = -float("inf")

    def delay(self, now: float) -> float:
        """The seconds to wait before the next step."""
        return max(self._next_at - now, 0.0)

    def handled(self, size: int, now: float) -> None:
        """A step has read messages of this size, or published this many bytes."""
        if 0 < size < _SMALL:
            # A step that did not wait its turn must not put off the later ones.
            self._next_at = min(max(self._next_at, now - (_BURST - 1) * _INTERVAL), now) + _INTERVAL
