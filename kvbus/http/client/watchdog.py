"""Time limits that do not count a pause of this process.

After a pause, an ordinary timer fires before the answers that arrived meanwhile have been read, and so blames
a healthy server. These limits are counted in steps, and a pause of any length uses up only one of them.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache

_STEPS = 8


class Watchdog:
    """Calls `on_expiry` after `seconds` in which nobody has set `quiet_steps` to 0. None is no limit."""

    __slots__ = ("_running", "_seconds", "on_expiry", "quiet_steps")

    def __init__(self, seconds: float | None, on_expiry: Callable[[], None]) -> None:
        self.quiet_steps, self.on_expiry, self._seconds = 0, on_expiry, seconds
        self._running: set[Watchdog] | None = None  # its ticker's

    def start(self) -> None:
        self.quiet_steps = 0
        if self._seconds:
            self._running = _ticker(asyncio.get_running_loop(), self._seconds).add(self)

    def stop(self) -> None:
        if self._running:
            self._running.discard(self)


class _Ticker:
    """One timer for all the watchdogs of one length. A timer for each would be a large part of a request's cost."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self._loop, self._step, self._is_ticking = loop, seconds / _STEPS, False
        self._running: set[Watchdog] = set()

    def add(self, watchdog: Watchdog) -> set[Watchdog]:
        self._running.add(watchdog)
        if not self._is_ticking:
            self._is_ticking = True
            self._loop.call_later(self._step, self._tick)
        return self._running

    def _tick(self) -> None:
        self._is_ticking = bool(self._running)
        if self._is_ticking:
            self._loop.call_later(self._step, self._tick)
        for watchdog in list(self._running):
            watchdog.quiet_steps += 1
            # The first step may have been cut short. An earlier expiry may have stopped this watchdog.
            if watchdog.quiet_steps > _STEPS and watchdog in self._running:
                watchdog.stop()
                watchdog.on_expiry()


_ticker = lru_cache(32)(_Ticker)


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
