"""Time limits that do not count a pause of the router itself.

After a pause, an ordinary timer fires before the answers that arrived meanwhile have been read, and so blames
a healthy engine. These limits are counted in steps, and a pause of any length uses up only one of them.
"""

import asyncio
from collections.abc import Callable

_STEPS = 8


class Watchdog:
    """Calls `on_expiry` after `seconds` in which nobody has set `quiet_steps` to 0. None is no limit."""

    def __init__(self, seconds: float | None, on_expiry: Callable[[], None]) -> None:
        self.quiet_steps = 0
        self._step, self._on_expiry = (seconds or 0) / _STEPS, on_expiry
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.stop()
        self.quiet_steps = 0
        if self._step:
            self._timer = self._loop.call_later(self._step, self._count)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _count(self) -> None:
        self.quiet_steps += 1
        if self.quiet_steps > _STEPS:  # the first step may have been cut short
            self._on_expiry()
        else:
            self._timer = self._loop.call_later(self._step, self._count)


class Deadline:
    """As `asyncio.timeout`, for a plain `with` block in a task. It raises TimeoutError."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._expired = seconds, False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._cancelled_before = task, task.cancelling()
        self._watchdog = Watchdog(self._seconds, self._expire)
        self._watchdog.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watchdog.stop()
        del self._watchdog  # it refers back to this object, which would keep the task alive
        if (
            self._expired
            and self._task.uncancel() <= self._cancelled_before
            and kind is asyncio.CancelledError
        ):
            raise TimeoutError from None

    def _expire(self) -> None:
        self._expired = True
        self._task.cancel()
