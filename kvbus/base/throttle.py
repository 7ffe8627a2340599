"""Rate limits for log messages."""

import math
from collections.abc import Hashable

_QUIET_SECONDS = 60.0
_MOST_A_MINUTE = 20
_MOST_REMEMBERED = 4096


class Throttle:
    """Allows one message a minute about each subject, so that a repeating fault cannot flood the log."""

    def __init__(self) -> None:
        self._quiet_until: dict[Hashable, float] = {}

    def allows(self, subject: Hashable, now: float) -> bool:
        """Whether to log about this subject now. If so, its next minute starts."""
        if now < self._quiet_until.get(subject, now):
            return False
        self._quiet_until = {each: until for each, until in self._quiet_until.items() if until > now}
        self._quiet_until[subject] = now + _QUIET_SECONDS
        return True


class FirstTimes:
    """Allows one message about each subject, and only a few a minute in all.

    Use one for each kind of message, so that a flood of one kind cannot hide another. A subject that is refused
    because of the rate is not remembered, so it is allowed when it next comes up. Any thread may use this.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()  # hashes, as a subject may be long
        self._allowed, self._minute_ends = 0, -math.inf

    def allows(self, subject: Hashable, now: float) -> bool:
        if hash(subject) in self._seen:
            return False
        if now >= self._minute_ends:
            self._allowed, self._minute_ends = 0, now + _QUIET_SECONDS
        if self._allowed >= _MOST_A_MINUTE:
            return False
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen = set()
        self._seen.add(hash(subject))
        self._allowed += 1
        return True
