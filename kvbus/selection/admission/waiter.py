"""A request's place in the queue, and what it waits for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from kvbus.selection.jobs import Job
from kvbus.selection.terms import WaitReason

Ending: TypeAlias = Literal["released", "displaced", "closed"]


class Need(NamedTuple):
    """Requests with equal needs wait in one line, so only the first of them has to be looked at.

    Attributes:
        kind: A "cached" request waits for a worker that has most of its prompt, and a "cold" one for any worker with
            cache space. An "overdue" one has waited too long for either.
        workers: The names of the workers that it waits for.
    """

    kind: Literal["cached", "cold", "overdue"]
    workers: frozenset[str]


@dataclass(eq=False, slots=True)
class Waiter:
    """A job on its way through admission.

    Attributes:
        job: Its owner replaces this when it is woken, as the fleet and the caches change.
        wake: Tells its owner to try again soon, and must return at once.
        can_be_displaced: Whether its owner can refuse it after it has begun to wait.
        size: The bytes that its owner holds for it.
        reason: Why it last had to wait, if it ever had to.
        ended: Set if it has lost its place: "released" by its owner, "displaced" from a full queue, or "closed".
        order: Among a tenant's requests of one priority, the lowest is served first.
        matched_tokens: The most of its prompt that any worker had when it last tried.
        evicted_tokens: What its conversation had lost when it came back.
    """

    job: Job
    wake: Callable[[], object] = lambda: None
    can_be_displaced: bool = True
    size: int = 0
    reason: WaitReason | None = None
    ended: Ending | None = None
    order: float = 0.0
    matched_tokens: int = 0
    evicted_tokens: int = 0
    is_overdue: bool = False
    need: Need | None = None
