"""Keeps a pass over a large ledger from stopping the bridge.

A checkpoint, a snapshot or a loss visits every block, which takes about a second for ten million. Such work
runs in another thread. Only one thread may have a ledger, so whatever else is due for that worker waits here,
in order. The worker's reader pauses too, which keeps this queue short. Other workers go on as usual.
"""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_TURN = 0.002  # seconds of waiting steps to run before the other workers get a turn


@dataclass(frozen=True)
class Threads:
    """How to get work done off the thread that drives the bridge."""

    submit: Callable[[Callable[[], Any]], Future[Any]]
    call_soon: Callable[
        [Callable[[], None]], object
    ]  # runs a function on the driving thread, from any thread
    fewest_blocks: int = 250_000  # a pass over fewer takes too little time to be worth handing over


class LedgerQueue:
    """The steps that wait for one ledger. Without `threads`, every step runs at once.

    Attributes:
        waiting: Whether a new step would have to wait.
        long_from: The fewest blocks for which work goes to another thread.
    """

    def __init__(
        self, threads: Threads | None, clock: Callable[[], float], on_idle: Callable[[], None]
    ) -> None:
        self.waiting = False
        self.long_from = threads.fewest_blocks if threads else math.inf
        self._threads = threads
        self._clock = clock
        self._on_idle = on_idle
        self._steps: deque[Callable[[], None]] = deque()
        self._job: tuple[Future[Any], Callable[[Any], None]] | None = None

    @property
    def busy(self) -> bool:
        """Whether another thread has the ledger, so that it must not even be read."""
        return self._job is not None

    def require_ledger(self) -> None:
        if self._job:
            raise RuntimeError("another thread has this ledger; use it in a step of the worker's queue")

    def is_long(self, blocks: int) -> bool:
        return blocks >= self.long_from

    def run(self, step: Callable[[], None]) -> None:
        if self.waiting:
            self._steps.append(step)
        else:
            step()

    def visit(self, blocks: int, work: Callable[[], _Result], then: Callable[[_Result], None]) -> None:
        """Do work that visits this many blocks, and pass its result on before any other step runs.

        Call this only while the ledger is not `busy`, as in a step.
        """
        if not (threads := self._threads) or not self.is_long(blocks):
            then(work())
            return
        future = threads.submit(work)
        self._job, self.waiting = (future, then), True
        future.add_done_callback(lambda _: threads.call_soon(self._take_turn))

    def finish(self) -> None:
        """Block until nothing is waiting."""
        while self.waiting:
            self._advance()

    def _take_turn(self) -> None:
        deadline = self._clock() + _TURN
        try:
            while self._can_advance() and self._clock() <= deadline:
                self._advance()
        finally:
            if self._threads and self._can_advance():
                self._threads.call_soon(self._take_turn)

    def _can_advance(self) -> bool:
        return self._job[0].done() if self._job else self.waiting

    def _advance(self) -> None:
        if self._job:
            (future, then), self._job = self._job, None
            then(future.result())
        elif self._steps:
            self._steps.popleft()()
        else:
            self.waiting = False
            self._on_idle()
