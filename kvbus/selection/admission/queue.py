"""The requests that wait for one model's workers, and whose turn it is."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator

from kvbus.selection.admission.line import Line, Place, Share, first_of
from kvbus.selection.admission.waiter import Need, Waiter
from kvbus.selection.terms import Request

LONGEST_HOLD = 120.0  # seconds
_NEWEST_SHARE = 0.2  # of a moving mean


class ModelQueue:
    """A waiter holds up only those that want its workers.

    Args:
        room_for: Gives the names of the workers that could take a waiter now, if it were its turn.
    """

    def __init__(self, room_for: Callable[[Waiter], Collection[str]]) -> None:
        self._room_for = room_for
        self._lines: dict[Need, Line] = {}
        self._places: dict[Waiter, Place] = {}
        self._woken: set[Waiter] = set()
        self._not_overdue: OrderedDict[Waiter, Place] = OrderedDict()  # oldest first
        self._shares: OrderedDict[Hashable, Share] = OrderedDict()  # by tenant, least recently seen first

    def __len__(self) -> int:
        return len(self._places)

    @property
    def asleep(self) -> int:
        """How many have not been woken. The others are about to leave, so they do not fill the queue."""
        return len(self._places) - len(self._woken)

    @property
    def is_shared(self) -> bool:
        """Whether several tenants have sent requests lately."""
        return len(self._shares) > 1

    def lengths(self) -> Iterator[tuple[Need, int]]:
        return ((need, len(line) + line.woken) for need, line in self._lines.items())

    def waiting_for_own_worker(self) -> Counter[str]:
        """How many wait for each worker because it has their prompt."""
        counts = Counter[str]()
        for need, line in self._lines.items():
            if need.kind == "cached":
                counts.update(dict.fromkeys(need.workers, len(line) // len(need.workers)))
        return counts

    def share_of(self, tenant: Hashable, now: float) -> Share:
        share = self._shares.setdefault(tenant, Share())
        share.seen_at = now
        self._shares.move_to_end(tenant)
        if not share.waiters:  # it cannot save up its turns for later
            least = min((first.share.served for first in self._firsts()), default=0.0)
            share.served = max(share.served, least)
        return share

    def largest_share(self) -> Share | None:
        return max(self._shares.values(), key=lambda share: len(share.waiters), default=None)

    def charge(self, request: Request, prefill_seconds: float, now: float) -> None:
        """Count a request against its tenant. Work that nobody had to wait for is free."""
        if self._places:
            share = self.share_of(request.tenant, now)
            share.served += (prefill_seconds + share.usual_decode) / request.weight

    def note_decode(self, tenant: Hashable, seconds: float) -> None:
        if share := self._shares.get(tenant):
            share.usual_decode += _NEWEST_SHARE * (seconds - share.usual_decode)

    def is_turn_of(self, waiter: Waiter, need: Need, room: Collection[str], now: float) -> bool:
        """Whether it may take one of the workers in `room`. A newcomer may not if one ahead of it could."""
        if waiter in self._woken or not self._places:
            return True
        newcomer = Place(waiter, self.share_of(waiter.job.request.tenant, now), now)
        for other, line in self._lines.items():
            if other.workers.isdisjoint(room):
                continue
            if line.woken:
                return False
            first = line.first()
            is_ahead = first and first_of([first, newcomer]) is first
            if first and is_ahead and (other == need or set(room) & set(self._room_for(first.waiter))):
                return False
        return True

    def add(self, waiter: Waiter, need: Need, now: float) -> None:
        """Put a newcomer in line, or one that was woken back in its place."""
        if place := self._places.get(waiter):
            self._leave_line(place, is_surprise=need != waiter.need)
        else:
            share = self.share_of(waiter.job.request.tenant, now)
            share.waiters[waiter] = None
            place = self._places[waiter] = self._not_overdue[waiter] = Place(waiter, share, now)
        waiter.need = need
        self._lines.setdefault(need, Line()).add(place)

    def remove(self, waiter: Waiter, *, is_admitted: bool) -> None:
        place = self._places.pop(waiter)
        self._not_overdue.pop(waiter, None)
        del place.share.waiters[waiter]
        self._leave_line(place, is_surprise=not is_admitted)
        if not self._places:  # nobody is owed anything
            self._shares.clear()

    def wake(self, count: int) -> None:
        """Give their turn to the first `count` waiters that have room."""
        for _ in range(count):
            ready = [first for first in self._firsts() if self._room_for(first.waiter)]
            if not (place := first_of(ready)):
                return
            self._wake(place)

    def recheck(self) -> None:
        """Wake the first of each line, as only its owner can tell whether it still waits for the right workers."""
        firsts = list(self._firsts())
        while first := first_of(firsts):
            firsts.remove(first)
            self._wake(first)

    def expire(self, now: float) -> None:
        """Wake those that have become overdue, and forget the tenants that have gone."""
        while self._not_overdue and next(iter(self._not_overdue.values())).since + LONGEST_HOLD <= now:
            waiter, place = self._not_overdue.popitem(last=False)
            if waiter not in self._woken:
                self._wake(place)
            waiter.is_overdue = True
        while self._shares and (oldest := next(iter(self._shares.items())))[1].seen_at + LONGEST_HOLD <= now:
            tenant, share = oldest
            if share.waiters:
                self.share_of(tenant, now)
            else:
                del self._shares[tenant]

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
