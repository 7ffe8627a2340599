"""Tells how old a bridge's messages are, although its clock is not the consumer's.

A bridge stamps its messages with its own steady clock. The `origin` is the consumer's time at which that clock
showed 0, and two facts pin it down. A message cannot arrive before it was sent, which gives an upper bound. A
pong cannot be sent before its ping, which gives a lower bound that no queue on the way back can distort.

The first message on a direct connection has not waited, so it sets the origin. Through a server it may have, so
nothing is believed until a pong has come. After that, pings are sent only while messages look late, which tells
a queue from a clock that has drifted or stood still.
"""

import math
from random import Random

_LATE = 1.0  # seconds, as is the next
_PING_INTERVAL = 0.5
_MOST_UNANSWERED = 128


class BridgeClock:
    """One bridge's clock, as a consumer knows it. `is_known` says whether ages can be told yet."""

    def __init__(self, *, relayed: bool) -> None:
        self.is_known = not relayed
        self._origin = math.inf
        self._looks_late = False
        self._ping_at = -math.inf
        self._pings: dict[int, float] = {}  # when each unanswered one was sent, by its nonce

    def observe(self, sent: float, now: float) -> None:
        self._origin = min(self._origin, now - sent)
        self._looks_late = now - sent - self._origin > _LATE

    def age(self, sent: float, now: float) -> float:
        """The seconds from the bridge's time `sent` to the consumer's time `now`."""
        return now - sent - self._origin if self.is_known else math.inf

    def next_ping(self, now: float, random: Random) -> int | None:
        """Return the nonce for a ping, if one should be sent now."""
        if now < self._ping_at or (self.is_known and not self._looks_late):
            return None
        if len(self._pings) == _MOST_UNANSWERED:
            del self._pings[next(iter(self._pings))]
        nonce = random.getrandbits(48)
        self._pings[nonce], self._ping_at, self._looks_late = now, now + _PING_INTERVAL, False
        return nonce

    def pong(self, nonce: int, sent: float) -> None:
        if (asked_at := self._pings.pop(nonce, None)) is not None:
            self._origin = max(self._origin, asked_at - sent) if self.is_known else asked_at - sent
            self.is_known = True
