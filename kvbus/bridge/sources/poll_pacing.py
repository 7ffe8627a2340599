"""Decides when to poll an engine next, and when an open poll is overdue. It does no I/O and reads no clock.

Some engines answer a poll at once. Others wait for events first, in one of the ways that their plugin lists
as `PollWait`s. The plugin says which to expect, and the time that each answer takes corrects that.
"""

from kvbus.plugin import PollSource, PollWait

_NO_WAIT = PollWait(0.0)
_QUICK = 0.5  # seconds; an answer that takes less has not waited for events
_SLACK = 0.5  # seconds by which a poll may outlast an idle one
_LEAST_OVERDUE = 1.0  # seconds, so that a slow network or a large answer does not change the accuracy
_LONGEST_GUESS = 2.5  # seconds; an answer with events may have been held open by those events
# Seconds between polls: while events are coming, for a while after the last one, and once the engine is idle.
_BUSY_INTERVAL, _LULL_INTERVAL, _IDLE_INTERVAL = 0.02, 0.05, 0.5
_BUSY_FOR, _LULL_FOR = 1.0, 5.0


class PollPacer:
    """The pace of one source, from one connection to the engine until it breaks.

    Attributes:
        wait: How the engine is believed to wait before it answers.
        is_sparing: Whether the next poll is put off for the engine's sake.
    """

    def __init__(self, source: PollSource) -> None:
        self.wait = source.wait or _NO_WAIT
        self.is_sparing = False
        self._known_waits = source.known_waits
        self._answers_at_once = False
        self._last_event_at = float("-inf")

    @property
    def overdue_after(self) -> float:
        """The seconds after which an open poll must be holding events back, or the engine has stopped."""
        return max(self.wait.idle + _SLACK, _LEAST_OVERDUE)

    def answered(self, took: float, had_events: bool, now: float) -> float:
        """Note an answer that took this many seconds, and return the seconds to wait before the next poll."""
        self._learn_wait(took, had_events)
        self.is_sparing = self.wait.pause > 0 and not had_events
        if had_events:
            self._last_event_at = now
            return 0.0
        if self.wait.idle:  # the engine did the waiting, so this loop cannot spin
            return self.wait.pause
        quiet = now - self._last_event_at
        return (
            _BUSY_INTERVAL if quiet < _BUSY_FOR else _LULL_INTERVAL if quiet < _LULL_FOR else _IDLE_INTERVAL
        )

    def _learn_wait(self, took: float, had_events: bool) -> None:
        # One quick answer settles it. A slow answer after that is a busy server, not one that waits.
        self._answers_at_once |= took < _QUICK
        if self._answers_at_once:
            self.wait = _NO_WAIT
        elif not had_events:
            waits = (_NO_WAIT, *self._known_waits) if self._known_waits else (PollWait(took),)
            self.wait = min(waits, key=lambda wait: abs(wait.idle - took))
        elif not self.wait.idle:
            # Only an empty answer tells the waits apart. Until one comes, allow for the shortest.
            guess = min(took, _LONGEST_GUESS)
            self.wait = PollWait(min((wait.idle for wait in self._known_waits), default=guess))
