"""The requests that wait for one model's workers, and whose turn it is."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter

from kvbus.selection.admission.line import Line, Place
from kvbus.selection.admission.shares import Shares
from kvbus.selection.admission.waiter import Need, Waiter
from kvbus.selection.terms import Request

LONGEST_HOLD = 120.0  # seconds
# So that no priority or weight can starve it, an overdue request that is the oldest gets one of so many turns.
_OLDEST_EVERY = 8
_RANK = attrgetter("rank")


class ModelQueue:
    """A waiter holds up only those that want its workers.

    Args:
        room_for: Gives the names of the workers that could take a waiter now, if it were its turn.
    """

    def __init__(self, room_for: Callable[[Waiter], Collection[str]]) -> None:
        self.shares = Shares()
        self._room_for = room_for
        self._lines: dict[Need, Line] = {}
        self._places: OrderedDict[Waiter, Place] = OrderedDict()  # oldest first
        self._woken: set[Waiter] = set()
        self._not_overdue: OrderedDict[Waiter, Place] = OrderedDict()  # oldest first
        self._turns_since_oldest = 0
        self._last_starving: str | None = None  # the request that had the last extra turn

    def __len__(self) -> int:
        return len(self._places)

    @property
    def asleep(self) -> int:
        """How many have not been woken. The others are about to leave, so they do not fill the queue."""
        return len(self._places) - len(self._woken)

    def lengths(self) -> Iterator[tuple[Need, int]]:
        return ((need, len(line) + line.woken) for need, line in self._lines.items())

    def waiting_for_own_worker(self) -> Counter[str]:
        """How many wait for each worker because it has their prompt."""
        counts = Counter[str]()
        for need, line in self._lines.items():
            if need.kind == "cached":
                counts.update(dict.fromkeys(need.workers, len(line) // len(need.workers)))
        return counts

    def charge(self, request: Request, prefill_seconds: float, now: float) -> None:
        """Count a request against its tenant. Work that nobody had to wait for is free."""
        if self._places:
            self.shares.charge(request, prefill_seconds, now, was_in_turn=request.id != self._last_starving)
            self._turns_since_oldest += 1

    def is_turn_of(self, waiter: Waiter, need: Need, room: Collection[str], now: float) -> bool:
        """Whether it may take one of the workers in `room`. A newcomer may not if one ahead of it could."""
        if waiter in self._woken or not self._places:
            return True
        starving = self._starving()
        if starving and set(room) & set(self._room_for(starving.waiter)):
            return False
        rank = Place(waiter, self.shares.of(waiter.job.request, now), now).rank
        for other, line in self._lines.items():
            if other.workers.isdisjoint(room):
                continue
            if line.woken:
                return False
            first = line.first()
            is_ahead = first and first.rank < rank
            if first and is_ahead and (other == need or set(room) & set(self._room_for(first.waiter))):
                return False
        return True

    def add(self, waiter: Waiter, need: Need, now: float) -> None:
        """Put a newcomer in line, or one that was woken back in its place."""
        if place := self._places.get(waiter):
            self._leave_line(place, is_surprise=need != waiter.need)
        else:
            share = self.shares.of(waiter.job.request, now)
            share.add_waiting(1)
            place = self._places[waiter] = self._not_overdue[waiter] = Place(waiter, share, now)
        waiter.need = need
        self._lines.setdefault(need, Line()).add(place)

    def remove(self, waiter: Waiter, *, is_admitted: bool) -> None:
        if is_admitted and (starving := self._starving()) and starving.waiter is waiter:
            self._turns_since_oldest = 0
            self._last_starving = waiter.job.request.id
        place = self._places.pop(waiter)
        self._not_overdue.pop(waiter, None)
        place.share.add_waiting(-1)
        self._leave_line(place, is_surprise=not is_admitted)
        if not self._places:  # nobody is owed anything
            self.shares.clear()

    def wake(self, count: int) -> None:
        """Give their turn to the first `count` waiters that have room."""
        for _ in range(count):
            place = self._starving()
            if not place or place.waiter in self._woken or not self._room_for(place.waiter):
                ready = (first for first in self._firsts() if self._room_for(first.waiter))
                place = min(ready, key=_RANK, default=None)
            if not place:
                return
            self._wake(place)

    def recheck(self) -> None:
        """Wake the first of each line, as only its owner can tell whether it still waits for the right workers."""
        for first in sorted(self._firsts(), key=_RANK):
            self._wake(first)

    def expire(self, now: float) -> None:
        """Wake those that have become overdue, and forget the tenants that have gone."""
        while self._not_overdue and next(iter(self._not_overdue.values())).since + LONGEST_HOLD <= now:
            waiter, place = self._not_overdue.popitem(last=False)
            if waiter not in self._woken:
                self._wake(place)
            waiter.is_overdue = True
        self.shares.expire(now)

    def _starving(self) -> Place | None:
        """The oldest waiter, if it is overdue and one of its extra turns has come."""
        oldest = next(iter(self._places.values()), None)
        is_due = oldest and oldest.waiter.is_overdue and self._turns_since_oldest >= _OLDEST_EVERY
        return oldest if is_due else None

    def _firsts(self) -> Iterator[Place]:
        return filter(None, (line.first() for line in self._lines.values()))

    def _wake(self, place: Place) -> None:
        assert place.waiter.need
        line = self._lines[place.waiter.need]
        line.remove(place)
        line.woken += 1
        self._woken.add(place.waiter)
        place.waiter.wake()

    def _leave_line(self, place: Place, *, is_surprise: bool) -> None:
        need = place.waiter.need
        assert need
        line = self._lines[need]
        if place.waiter in self._woken:
            self._woken.remove(place.waiter)
            line.woken -= 1
            # What has changed for this one may have changed for the whole line, so the next one looks too.
            if is_surprise and (first := line.first()):
                self._wake(first)
        else:
            line.remove(place)
        if not line and not line.woken:
            del self._lines[need]
