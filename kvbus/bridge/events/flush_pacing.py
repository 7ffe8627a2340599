"""Decides when the bridge may next publish its changes."""

_SMALL = 4096  # bytes
_INTERVAL = 0.002  # seconds that each small flush uses up
_BURST = 4  # small flushes that may follow each other at once


class FlushPacing:
    """Changes are published at once, unless they keep coming a few blocks at a time, as they do during decoding.

    Every flush has a fixed cost in the bridge and in each consumer. A large one is worth that. Small ones are
    limited in rate, so that each takes in more.
    """

    def __init__(self) -> None:
        self._next_at = -float("inf")

    def delay(self, now: float) -> float:
        """The seconds to wait before the next flush."""
        return max(self._next_at - now, 0.0)

    def flushed(self, size: int, now: float) -> None:
        """A flush has published this many bytes."""
        if 0 < size < _SMALL:
            self._next_at = max(self._next_at, now - (_BURST - 1) * _INTERVAL) + _INTERVAL
