"""Each tenant's account of the time that it has had from one model's workers."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from kvbus.selection.terms import Request

_MOST_OWED = 10.0  # seconds of a worker's time, to a tenant whose requests could not be served for a while
_REMEMBERED = 120.0  # seconds after a tenant's last request
_NEWEST_SHARE = 0.2  # of a moving mean


@dataclass(eq=False, slots=True)
class _Level:
    """The tenants of one priority.

    Attributes:
        clock: What each would have been served by now, if all had been served evenly. A newcomer starts here.
        weight: The sum of the weights of those that have a request waiting.
    """

    clock: float = 0.0
    weight: float = 0.0
    shares: int = 0


@dataclass(eq=False, slots=True)
class Share:
    """One tenant's account at one priority.

    Attributes:
        served: The seconds of a worker's time that it has had while others waited, divided by its weight.
        usual_decode: The seconds of a worker's time that one of its answers takes, which is not known in advance.
    """

    level: _Level
    weight: float = 1.0
    served: float = 0.0
    usual_decode: float = 0.05
    seen_at: float = 0.0
    waiting: int = 0

    def add_waiting(self, change: int) -> None:
        self.level.weight += self.weight * (bool(self.waiting + change) - bool(self.waiting))
        self.waiting += change


class Shares:
    """Start-time fair queueing. Each priority has accounts of its own, so none pays for another's turns."""

    def __init__(self) -> None:
        self._levels: dict[float, _Level] = {}
        self._shares: OrderedDict[tuple[Hashable, float], Share] = OrderedDict()  # least recently seen first

    def of(self, request: Request, now: float) -> Share:
        key = request.tenant, request.priority
        if not (share := self._shares.get(key)):
            level = self._levels.setdefault(request.priority, _Level())
            level.shares += 1
            share = self._shares[key] = Share(level)
        self._shares.move_to_end(key)
        share.seen_at = now
        if share.waiting:
            share.level.weight += request.weight - share.weight
        share.weight = request.weight
        # It cannot save up its turns for later.
        share.served = max(share.served, share.level.clock - (_MOST_OWED if share.waiting else 0))
        return share

    def charge(self, request: Request, prefill_seconds: float, now: float, *, was_in_turn: bool) -> None:
        share = self.of(request, now)
        level = share.level
        seconds = prefill_seconds + share.usual_decode
        level.clock += seconds / (level.weight + (0 if share.waiting else share.weight))
        if was_in_turn:
            level.clock = max(level.clock, share.served)
        share.served += seconds / share.weight

    def note_decode(self, tenant: Hashable, priority: float, seconds: float) -> None:
        if share := self._shares.get((tenant, priority)):
            share.usual_decode += _NEWEST_SHARE * (seconds - share.usual_decode)

    def expire(self, now: float) -> None:
        while self._shares and next(iter(self._shares.values())).seen_at + _REMEMBERED <= now:
            key, share = self._shares.popitem(last=False)
            if share.waiting:
                share.seen_at = now
                self._shares[key] = share
                continue
            share.level.shares -= 1
            if not share.level.shares:
                del self._levels[key[1]]

    def clear(self) -> None:
        self._levels.clear()
        self._shares.clear()
