"""A rate limit for log messages."""

from collections.abc import Hashable

_QUIET_SECONDS = 60.0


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
