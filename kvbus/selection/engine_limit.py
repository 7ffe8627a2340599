"""Learns how many requests an engine can take, from its reports of its own queue.

An engine serves its queue in the order of arrival, so the router can put tenants and priorities in order only among the
requests that it keeps. A few are left in the engine's queue, so that the engine never waits for the router.
"""

import math

from kvbus.base.terms import EngineLoad

# The fewest requests that are left in the engine's queue. It schedules better with more to choose from, so it gives
# those up only where there are tenants or priorities to put in order.
_FEW_SPARE = 2
_MANY_SPARE = 12
_SPARE_SHARE = 1 / 8  # of the running requests
_REPORTS_TO_BELIEVE = 2  # in a row, as an engine soon takes up a burst by itself
_LASTS = 600.0  # seconds since the engine last had too many


class EngineLimit:
    """
    Attributes:
        requests: The most that the worker should have in flight, from all senders.
        spare: How many of those are meant to be in the engine's queue.
    """

    def __init__(self) -> None:
        self.requests = math.inf
        self.spare = _MANY_SPARE
        self._long_queues = 0
        self._reported_at = -math.inf
        self._exceeded_at = -math.inf

    def report(self, load: EngineLoad, in_flight: float, at: float, *, order_matters: bool) -> None:
        """`in_flight` is what the routers have booked on the worker now."""
        if at <= self._reported_at:
            return
        self._reported_at = at
        self.spare = max(int(load.running * _SPARE_SHARE), _FEW_SPARE if order_matters else _MANY_SPARE)
        is_known = self.requests < math.inf
        self._long_queues = self._long_queues + 1 if load.waiting > 2 * self.spare else 0
        if self._long_queues >= _REPORTS_TO_BELIEVE or (is_known and load.waiting > self.spare):
            self.requests = load.running + self.spare
            self._exceeded_at = at
        elif at > self._exceeded_at + _LASTS:
            self.requests = math.inf
        elif in_flight >= self.requests:  # the limit binds, so see whether the engine can take more
            self.requests = (
                max(self.requests + 1, load.running + self.spare) if load.waiting else 2 * self.requests
            )
