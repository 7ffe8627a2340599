"""Spreads a burst of requests over turns of the event loop.

Left alone, hundreds of requests that arrive together are all handled in one turn, and nothing else in the process
gets any CPU meanwhile.
"""

import asyncio
from collections import deque

_IN_A_TURN = 16


class Pacer:
    """Lets a few callers through in each turn, in the order in which they came."""

    def __init__(self) -> None:
        self._passed = 0  # in this turn
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        if self._passed < _IN_A_TURN:
            self._passed += 1
        else:
            self._waiting.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def _next_turn(self) -> None:
        self._passed = 0
        while self._waiting and self._passed < _IN_A_TURN:
            if not (waiter := self._waiting.popleft()).cancelled():
                waiter.set_result(None)
                self._passed += 1
        if self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
