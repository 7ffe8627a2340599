"""Puts the fleet, the index and the clock behind the selector, for its routes and for the proxy."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from kvbus.router.fleet import Member
from kvbus.router.watch import Watch
from kvbus.router.wire import Refusal
from kvbus.selection import Choice, NoWorker, QueueFull, Request, Role, Selector, Worker
from kvbus.selection.terms import Matches

_LOOK_AGAIN = 1.0  # seconds between a waiting request's looks at who could take it


@dataclass(frozen=True)
class Job:
    """The fleet and its caches change while a request waits, so two fields are functions."""

    id: str
    workers: Callable[[], Sequence[Member]]  # those that may take it; a Refusal if there are none
    matches: Callable[[], Matches]
    length: int
    hashes: Sequence[int]
    role: Role = "aggregated"


class Dispatcher:
    def __init__(self, watch: Watch, selector: Selector) -> None:
        self.selector = selector
        self._fleet = watch.fleet
        self._listed: object = None
        self._waiting: dict[str, tuple[Job, asyncio.Future[Choice]]] = {}
        self._kept: set[str] = set()
        self._renew_at = 0.0
        watch.on_sync.append(self._synced)

    def select(self, job: Job) -> Choice:
        try:
            return self.selector.select(self._request(job, _names(job)), monotonic())
        except NoWorker as error:
            raise Refusal(503, str(error)) from None

    async def reserve(self, job: Job, worker: str | None = None) -> Choice:
        """This waits if every worker is busy and there is a queue, unless a worker is given."""
        if job.id in self._waiting or self.holds(job.id):
            raise Refusal(409, f"the `id` {job.id!r} is in use; release it, or give another")
        allowed = _names(job)
        request = self._request(job, allowed)
        try:
            if worker is not None:
                return self.selector.reserve(request, monotonic(), worker)
            return self.selector.submit(request, monotonic()) or await self._wait(job, allowed)
        except NoWorker as error:
            raise Refusal(503, str(error)) from None
        except QueueFull as error:
            raise Refusal(429, str(error)) from None

    def holds(self, request: str) -> bool:
        self._admit()  # which also ends the reservations that have expired
        return request in self.selector

    def keep(self, request: str) -> None:
        """The proxy sees this request end, so its reservation need not expire."""
        self._kept.add(request)

    def prefill_complete(self, request: str) -> bool:
        known = self.selector.prefill_complete(request, monotonic())
        self._admit()
        return known

    def release(self, request: str, failed: bool = False) -> bool:
        self._kept.discard(request)
        known = self.selector.release(request, monotonic(), failed=failed)
        self._admit()
        return known

    def drain(self, name: str, drained: bool) -> list[Member]:
        members = self._fleet.drain(name, drained)
        for member in members:
            self.selector.drain(member.name, drained)
        return members

    def _request(self, job: Job, allowed: set[str]) -> Request:
        return Request(job.id, job.length, job.matches(), job.hashes, allowed, job.role)

    async def _wait(self, job: Job, allowed: set[str]) -> Choice:
        admitted: asyncio.Future[Choice] = asyncio.get_running_loop().create_future()
        self._waiting[job.id] = job, admitted
        try:
            while not admitted.done():
                if job.id not in self.selector:
                    raise Refusal(409, "the reservation was released while it waited")
                names = _names(job)
                allowed &= names
                allowed |= names
                await asyncio.wait([admitted], timeout=_LOOK_AGAIN)
            return admitted.result()
        except BaseException:
            self.release(job.id, failed=True)
            raise
        finally:
            del self._waiting[job.id]

    def _admit(self) -> None:
        for choice in self.selector.admit(monotonic(), lambda asked: self._waiting[asked.id][0].matches()):
            self._waiting[choice.request][1].set_result(choice)

    def _synced(self, gone: Sequence[str]) -> None:
        for name in gone:
            self.selector.drain(name, False)
        if self._listed is not self._fleet.models:  # which is rebuilt on any change
            self._listed = self._fleet.models
            self.selector.set_workers(_workers(list(self._fleet.members.values())))
        if (now := monotonic()) >= self._renew_at:
            self._renew_at = now + self.selector.settings.reservation_seconds / 4
            for request in self._kept:
                self.selector.renew(request, now)
        self._admit()


def _names(job: Job) -> set[str]:
    return {member.name for member in job.workers()}


def _workers(members: Sequence[Member]) -> list[Worker]:
    ranks = Counter(member.instance for member in members)
    return [
        Worker(
            member.name,
            member.instance,
            member.description.role,
            member.description.accuracy,
            addressable=bool(member.description.headers) or ranks[member.instance] == 1,
        )
        for member in members
    ]
