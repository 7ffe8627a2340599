"""Measures how far the bridge is behind an engine, from the timestamps on the engine's batches.

On a link that is too slow, batches queue at the engine, and the bridge's own socket looks empty. What gives
this away is a batch's offset: the time of its arrival less its timestamp. The lowest offset so far is taken for
the difference between the two clocks, and anything above that is lag.

But the engine's clock can also drift or be set. A timestamp that goes back, or leaps ahead, shows a step, and
the lag is carried across it. Any other change of the clock looks just like a queue. So when batches keep coming
late, the meter asks for a probe, which is a second connection to the engine. A new connection has no queue, so
its first batch is fresh. The time until that same batch arrives on the first connection is the lag, whatever
the engine's clock does, and that corrects the estimate.

A probe cannot see a queue that lies before the engine's socket, such as one in a proxy. For that, if the
engine's clock has agreed with ours, lag also counts when it builds up steadily and faster than a clock drifts.

This module does no I/O, and is given the time.
"""

import math
from collections.abc import Callable

from kvbus.base.terms import LONGEST_LAG

# In seconds.
_LATE = 1.0  # a smaller lag is not worth a probe
_PROBE_PATIENCE = 0.5  # after this long with no answer to a probe, late batches are believed
_QUIET = 1.0  # with no batch for this long, no queue is left
_SAMPLING = 0.005  # while batches are on time, one in this interval is enough to look at
_JITTER = 0.1  # a timestamp that goes back by less is not a step of the clock

_SLOWEST_LINK = 10_000  # bytes a second
_FASTEST_DRIFT = 0.25  # far more than a time daemon uses to correct a clock


class LagMeter:
    """The lag on one connection.

    `wall_clock` gives this machine's time of day, if it is known. `can_probe` says whether the caller will act on
    `wants_probe`.
    """

    def __init__(self, wall_clock: Callable[[], float] | None = None, *, can_probe: bool = False) -> None:
        self._wall_clock, self._can_probe = wall_clock, can_probe
        self.reconnected()

    def reconnected(self) -> None:
        """Start again, as a new connection has no queue."""
        self._origin: float | None = None  # the offset of a batch that did not wait
        self._timestamp = self._arrived = self._gap = 0.0  # of the last batch, and the time before it
        self._size = 0
        self._lag = self._steady_lag = 0.0
        self._skip_until = -math.inf
        self._clocks_agreed = False
        self._late_batches, self._suspected_at = 0, 0.0
        self._is_confirmed = False
        self._number = -1  # of the last batch
        self._awaited: tuple[int, float] | None = None  # the number of a probe's batch, and when it arrived

    @property
    def wants_probe(self) -> bool:
        return self._can_probe and self._late_batches > 1 and not self._awaited

    def observe(self, number: int, timestamp: object, size: int, now: float) -> None:
        """Take a live batch's number and timestamp, and the size of its message. A bad timestamp is ignored."""
        self._number = number
        if now < self._skip_until or not (isinstance(timestamp, float | int) and math.isfinite(timestamp)):
            return
        offset, advance, gap = now - timestamp, timestamp - self._timestamp, now - self._arrived
        if self._origin is None:
            self._origin = offset
        elif self._awaited and number >= self._awaited[0]:
            self._origin, self._awaited = offset - (now - self._awaited[1]), None
        elif not advance:  # a clock that stands still says nothing
            return
        elif self._has_stepped(advance, offset - self._origin):
            self._origin = offset - self._lag
        else:
            self._origin = min(self._origin, offset)
        if not self._clocks_agreed:
            self._clocks_agreed = bool(self._wall_clock and abs(self._wall_clock() - timestamp) < LONGEST_LAG)
        elif (growth := gap - advance) < _LATE and advance > 0:
            self._steady_lag = max(self._steady_lag + growth - _FASTEST_DRIFT * gap, 0.0)
        self._timestamp, self._arrived, self._gap, self._size = timestamp, now, gap, size
        self._lag = offset - self._origin
        if self._lag <= _LATE:
            self._late_batches, self._is_confirmed = 0, False
            self._skip_until = -math.inf if self._awaited else now + _SAMPLING
            return
        self._late_batches += 1
        if self._late_batches <= 2:
            self._suspected_at = now
        self._is_confirmed |= now - self._suspected_at >= _PROBE_PATIENCE

    def _has_stepped(self, advance: float, lag: float) -> bool:
        # A sudden fall may also be the end of a queue. If a probe can tell, wait for it.
        is_sudden_fall = lag < self._lag - _LATE and self._is_confirmed and self._can_probe
        return advance < -_JITTER or lag < -_LATE or is_sudden_fall

    def probed(self, number: int, now: float) -> None:
        """Take the number of the first batch on a new connection."""
        if number > self._number:
            self._awaited, self._skip_until = (number, now), -math.inf
        elif self._origin is not None:  # the first connection was no slower
            self._origin = self._arrived - self._timestamp
            self._lag, self._late_batches, self._is_confirmed = 0.0, 0, False

    def replayed(self, number: int) -> None:
        """Take the number of a replayed batch. It may be an awaited one that the live connection dropped."""
        if self._awaited and number >= self._awaited[0]:
            self._awaited = None

    def seconds(self, now: float) -> float:
        """Return the lag that there is evidence for. Call this several times a second."""
        # A probe's batch is still on its way, however quiet the connection is.
        if self._awaited and (waited := now - self._awaited[1]) >= _PROBE_PATIENCE:
            return max(self._lag, self._steady_lag, waited)
        # A large message may take long to cross a slow link, and the connection looks quiet meanwhile.
        if now - self._arrived > _QUIET + min(2 * self._gap, self._size / _SLOWEST_LINK):
            if self._is_confirmed and not self._can_probe:  # nothing else would ever excuse the clock
                self._origin = None
            self._lag = self._steady_lag = 0.0
            self._late_batches, self._is_confirmed = 0, False
        return max(self._lag if self._is_confirmed else 0.0, self._steady_lag)
