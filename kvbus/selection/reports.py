"""Works out the load on a worker that this router has not booked: other routers', and that of direct clients."""

import math
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from kvbus.base.terms import EngineLoad
from kvbus.selection.terms import Load

# In seconds.
ALONE_AFTER = 5.0  # since another router was last heard
_FADES_IN = 4.0  # every router sees the same report, so they would all herd on an old one
_OLDEST_REPORT = 10.0
_UNCERTAINTY = 0.1  # in the time of a report
_OLDEST_BOOKINGS = 3.0  # a router repeats its bookings every second

_MOST_CHANGES = 4096
_MOST_ROUTERS = 256


class Extra(NamedTuple):
    """Load to add to this router's own bookings. `waiting` counts requests whose prefill is not known."""

    requests: float = 0.0
    waiting: float = 0.0
    prefill_tokens: float = 0.0
    decode_tokens: float = 0.0


class OthersLoad:
    """Other routers' bookings on one worker, and the requests that its engine reports beyond all bookings.

    A report counts booked requests too. So those that were booked when it was made are taken off it, and those that
    are booked now are added. No request is counted twice, and none is missed for being new.
    """

    def __init__(self) -> None:
        self._own = 0
        self._routers: dict[Hashable, tuple[Load, float]] = {}  # each with when it was heard, oldest first
        self._booked = Extra()  # their sum
        # How many requests all routers had booked, each count with the time from which it held.
        self._counts: deque[tuple[float, float]] = deque([(-math.inf, 0)], _MOST_CHANGES)
        self._reported_at, self._unbooked = -math.inf, Extra()

    def note_own(self, requests: int, now: float) -> None:
        self._own = requests
        self._counts.append((now, requests + self._booked.requests))

    def note_router(self, router: Hashable, load: Load | None, now: float) -> None:
        self._routers.pop(router, None)
        if load and load.requests and len(self._routers) < _MOST_ROUTERS:
            self._routers[router] = load, now
        loads = [load for load, _ in self._routers.values()]
        self._booked = Extra(
            requests=sum(load.requests for load in loads),
            prefill_tokens=sum(load.prefill_tokens for load in loads),
            # Requests from several routers may share a prefix, and nothing shows that.
            decode_tokens=sum(load.decode_tokens for load in loads),
        )
        self.note_own(self._own, now)

    def report(self, load: EngineLoad, at: float) -> None:
        if at <= self._reported_at:
            return
        while len(self._counts) > 1 and self._counts[1][0] <= at - _UNCERTAINTY:
            self._counts.popleft()
        booked = self._counts[0][1]
        for since, requests in self._counts:
            if since > at:
                break
            booked = max(booked, requests)
        total = load.running + load.waiting
        share = max(total - booked, 0) / max(total, 1)
        tokens = (load.kv_used or 0.0) * (load.capacity_tokens or 0)
        self._reported_at, self._unbooked = (
            at,
            Extra(share * total, share * load.waiting, 0.0, share * tokens),
        )

    @property
    def routers(self) -> int:
        """How many other routers have requests on the worker."""
        return len(self._routers)

    def senders(self, now: float) -> int:
        """The same, and one more for all the clients that use no router."""
        return self.routers + (self.as_of(now).requests >= self._booked.requests + 1)

    def as_of(self, now: float) -> Extra:
        while self._routers and now - next(iter(self._routers.values()))[1] > _OLDEST_BOOKINGS:
            self.note_router(next(iter(self._routers)), None, now)
        if not self._unbooked.requests or (age := max(now - self._reported_at, 0.0)) > _OLDEST_REPORT:
            return self._booked
        weight = math.exp(-age / _FADES_IN)
        return Extra(*(one + weight * other for one, other in zip(self._booked, self._unbooked, strict=True)))
