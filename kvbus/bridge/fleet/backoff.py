"""How long to wait before asking a server again. No I/O."""

import random

from kvbus.base.errors import KvbusError

# All in seconds.
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 300.0  # a wrong header must not blind the bridge for a day


class ToldToWait(KvbusError):
    """A refusal that came with `Retry-After`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Backoff:
    """The pause doubles while attempts keep ending soon, whether or not they end in an error."""

    def __init__(self) -> None:
        self._pause = 0.0

    def after(self, lasted: float, error: KvbusError | None = None) -> float:
        """The seconds to wait after an attempt that took `lasted` seconds."""
        is_going_on = lasted < 4 * _LONGEST_PAUSE
        self._pause = min(max(2 * self._pause if is_going_on else 0, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        # Bridges that lost the server together must not all come back together.
        pause = self._pause * random.uniform(0.8, 1)
        return (
            max(pause, min(error.seconds, _LONGEST_RETRY_AFTER)) if isinstance(error, ToldToWait) else pause
        )
