"""The queue in which requests wait while every worker that could serve them is busy."""

from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvbus.selection.jobs import Job
from kvbus.selection.terms import Worker


@dataclass(eq=False, slots=True)
class Waiter:
    """A job's place in the queue.

    Attributes:
        job: Its owner replaces this as the fleet changes.
        wake: Tells its owner to try again soon, and must return at once.
        order: The lowest is served first, and of equal ones the earliest.
        was_released: Whether somebody has ended the request while it waited.
    """

    job: Job
    wake: Callable[[], object] | None = None
    order: float = 0.0
    was_released: bool = False


class WaitingQueue:
    """The waiters in the order in which they will be served. One holds up only those that want its workers."""

    def __init__(self) -> None:
        self._by_id: dict[str, Waiter] = {}
        self._in_order: list[Waiter] = []
        self._woken: set[Waiter] = set()

    def __len__(self) -> int:
        return len(self._in_order)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._in_order)

    def find(self, request: str) -> Waiter | None:
        return self._by_id.get(request)

    def has(self, waiter: Waiter) -> bool:
        return self._by_id.get(waiter.job.request.id) is waiter

    def add(self, waiter: Waiter) -> None:
        self._by_id[waiter.job.request.id] = waiter
        insort(self._in_order, waiter, key=lambda each: each.order)

    def discard(self, waiter: Waiter) -> None:
        if self.has(waiter):
            del self._by_id[waiter.job.request.id]
            self._in_order.remove(waiter)
            self._woken.discard(waiter)

    @property
    def asleep(self) -> int:
        """How many have not been woken. The others are about to leave, so they do not fill the queue."""
        return len(self._in_order) - len(self._woken)

    def wake(self, free: Sequence[Worker], count: int) -> None:
        """Give their turn to the first `count` waiters that are asleep and could use one of the `free` workers."""
        for waiter in self._in_order if free else ():
            if waiter.wake and waiter not in self._woken and waiter.job.usable(free):
                self._woken.add(waiter)
                waiter.wake()
                if not (count := count - 1):
                    break

    def room_for(self, waiter: Waiter, free: Sequence[Worker]) -> list[Worker]:
        """The `free` workers that this waiter may take now. Out of turn, there are none if another wants any."""
        usable = waiter.job.usable(free)
        if waiter in self._woken:
            self._woken.remove(waiter)
            return usable
        is_wanted = usable and any(
            not set(other.job.usable(free)).isdisjoint(usable) for other in self._in_order
        )
        return [] if is_wanted else usable
