"""The order among requests that wait for the same thing: by priority, then by their tenants' fair shares."""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import TypeAlias

from kvbus.selection.admission.shares import Share
from kvbus.selection.admission.waiter import Waiter

Rank: TypeAlias = tuple[float, float, float, int]
"""The lowest is served first."""

_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class Place:
    """A waiter's place in the order. It outlasts the waiter's moves between lines."""

    waiter: Waiter
    share: Share
    since: float
    number: int = field(default_factory=_numbers.__next__)

    @property
    def rank(self) -> Rank:
        waiter = self.waiter
        return -waiter.job.request.priority, self.share.served, waiter.order, self.number


class Line:
    """A heap of tenants, each with a heap of its requests. No step takes longer in a longer line.

    An entry that is out of date is mended when it comes to the top. That is soon enough, as a tenant's rank only ever
    gets worse, except in `add`.

    Attributes:
        woken: How many have left it for their turn, and have yet to take that.
    """

    def __init__(self) -> None:
        self.woken = 0
        self._places: dict[int, Place] = {}  # by a ticket, which is new each time that one is added
        self._tickets: dict[Place, int] = {}
        self._by_tenant: dict[Share, list[tuple[float, float, int, int]]] = {}
        self._tenants: list[tuple[Rank, int, Share]] = []
        self._listed: dict[Share, int] = {}  # the ticket of each tenant's entry that still counts
        self._removed = 0

    def __len__(self) -> int:
        return len(self._places)

    def add(self, place: Place) -> None:
        ticket = self._tickets[place] = next(_numbers)
        self._places[ticket] = place
        urgency, _, order, number = rank = place.rank
        own = self._by_tenant.setdefault(place.share, [])
        heapq.heappush(own, (urgency, order, number, ticket))
        if own[0][-1] == ticket:
            self._list(place.share, rank)

    def remove(self, place: Place) -> None:
        del self._places[self._tickets.pop(place)]
        self._removed += 1
        if self._removed > 2 * len(self._places) + 100:  # the entries of those that left would pile up
            places = list(self._places.values())
            for table in (self._places, self._by_tenant, self._tenants, self._listed):
                table.clear()
            self._removed = 0
            for each in places:
                self.add(each)

    def first(self) -> Place | None:
        while self._tenants:
            rank, ticket, share = self._tenants[0]
            place = self._first_of(share) if self._listed.get(share) == ticket else None
            if place and place.rank == rank:
                return place
            heapq.heappop(self._tenants)
            if place:
                self._list(share, place.rank)
        return None

    def _list(self, share: Share, rank: Rank) -> None:
        ticket = self._listed[share] = next(_numbers)
        heapq.heappush(self._tenants, (rank, ticket, share))

    def _first_of(self, share: Share) -> Place | None:
        own = self._by_tenant[share]
        while own:
            if place := self._places.get(own[0][-1]):
                return place
            heapq.heappop(own)
        del self._by_tenant[share], self._listed[share]
        return None
