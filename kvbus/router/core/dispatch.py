"""Connects the selector to the fleet and the clock, and lets a request wait for a free worker."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kvbus.base.terms import LIVE
from kvbus.router.core.booking_exchange import BookingExchange
from kvbus.router.core.errors import Conflict, Overloaded, PluginFailed, Unavailable
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.plugin_guards import POLICY_FAILED, guard_policy
from kvbus.selection import Choice, Load, NoWorker, QueueFull, Request, Selector, Worker
from kvbus.selection.terms import Matches

_RECHECK_EVERY = 1.0  # seconds between a waiting request's checks of which workers could take it


@dataclass(frozen=True)
class RoutingJob:
    """A request that needs a worker.

    The fleet and its caches change while a request waits, so `workers` and `matches` are functions.
    """

    request: Request  # without its matches and its allowed workers
    workers: Callable[[], Sequence[FleetWorker]]  # those that may take it; it may raise a RouterError
    matches: Callable[[], Matches]

    @property
    def id(self) -> str:
        return self.request.id


class Dispatcher:
    """Books requests on workers. The selector inside it holds every booking, and which workers are drained here."""

    def __init__(
        self, fleet: Fleet, selector: Selector, clock: Callable[[], float], exchange: BookingExchange
    ) -> None:
        self._exchange = exchange
        self.selector = selector
        selector.policy = guard_policy(selector.policy)
        self._fleet, self._clock = fleet, clock
        self._listed_models: object = None  # `Fleet.models` when the selector was last given the workers
        self._waiting: dict[str, tuple[RoutingJob, asyncio.Future[Choice]]] = {}
        self._renewed: set[str] = set()
        self._renew_at = 0.0
        self._reported: dict[str, Mapping[str, int]] = {}  # the counters last passed on, by worker

    def select(self, job: RoutingJob) -> Choice:
        """Choose a worker, and book nothing."""
        try:
            return self._checked(self.selector.select(self._request(job, _names(job)), self._clock()))
        except NoWorker as error:
            raise Unavailable(str(error)) from None

    async def reserve(self, job: RoutingJob, worker: str | None = None) -> Choice:
        """Book the job on the given worker, or on the best one, waiting in the queue if all are busy."""
        if self._waiting or job.id in self.selector:
            self._admit()  # this also ends the reservations that have expired, and so frees their ids
        if job.id in self._waiting or job.id in self.selector:
            raise Conflict(f"the `id` {job.id!r} is in use; release it, or give another")
        allowed = _names(job)
        request = self._request(job, allowed)
        try:
            if worker is not None:
                return self._checked(self.selector.reserve(request, self._clock(), worker))
            return self._checked(
                self.selector.submit(request, self._clock()) or await self._wait(job, allowed)
            )
        except NoWorker as error:
            raise Unavailable(str(error)) from None
        except QueueFull as error:
            raise Overloaded(str(error)) from None

    def reserve_at_once(self, job: RoutingJob, worker: FleetWorker) -> Choice:
        """Book a job that only this worker can serve, even if it is busy or drained."""
        try:
            return self._checked(self.selector.book_on(worker.name, self._request(job, set()), self._clock()))
        except NoWorker as error:
            raise Unavailable(str(error)) from None

    def decode_holder(self, job: RoutingJob) -> str | None:
        """As `Selector.decode_holder`."""
        if not (self.selector.settings.decode_tail_tokens and (names := _names(job))):
            return None
        return self.selector.decode_holder(self._request(job, names), self._clock())

    def prompt_worker(self, job: RoutingJob) -> str:
        """As `Selector.prompt_worker`."""
        try:
            return self.selector.prompt_worker(self._request(job, _names(job)), self._clock())
        except NoWorker as error:
            raise Unavailable(str(error)) from None

    def renew_until_released(self, request: str) -> None:
        """Keep a reservation from expiring. It is for callers that are certain to see their request end."""
        self._renewed.add(request)

    def prefill_complete(self, request: str) -> bool:
        known = self.selector.prefill_complete(request, self._clock())
        self._on_less_load()
        return known

    def release(self, request: str, failed: bool = False) -> bool:
        self._renewed.discard(request)
        known = self.selector.release(request, self._clock(), failed=failed)
        self._on_less_load()
        return known

    def loads(self) -> dict[str, Load]:
        return self.selector.loads(self._clock())

    def drain(self, workers: Sequence[FleetWorker], drained: bool) -> None:
        """Stop or resume sending new requests to these workers."""
        for worker in workers:
            self.selector.drain(worker.name, drained)

    def is_drained(self, worker: FleetWorker) -> bool:
        """Whether it is drained at this router, or for all routers at its bridge."""
        return worker.description.drained or self.selector.is_draining(worker.name)

    def takes_requests(self, worker: FleetWorker) -> bool:
        return not (worker.asleep or self.is_drained(worker))

    def is_usable(self, worker: FleetWorker) -> bool:
        return worker.healthy and self.takes_requests(worker)

    def follow_fleet(self, forgotten: Sequence[str]) -> None:
        """Call this after each sync of the fleet. It also renews reservations and admits waiting requests."""
        for name in forgotten:
            self.selector.drain(name, False)
            self._reported.pop(name, None)
        if self._listed_models is not self._fleet.models:
            self._listed_models = self._fleet.models
            self.selector.set_workers(_for_selector(list(self._fleet.workers.values())))
        for worker in self._fleet.workers.values():
            if worker.counters and worker.counters is not self._reported.get(worker.name):
                self._report(worker)
        if (now := self._clock()) >= self._renew_at:
            self._renew_at = now + self.selector.settings.reservation_seconds / 4
            for request in self._renewed:
                self.selector.renew(request, now)
        self._exchange.repeat()
        self._admit()

    def _report(self, worker: FleetWorker) -> None:
        """Pass on what a new heartbeat says."""
        counters = worker.counters
        if counters.get("clears", 0) > self._reported.get(worker.name, counters).get("clears", 0):
            self.selector.forget(worker.name)
        self._reported[worker.name] = counters
        load, at = worker.load or (None, 0.0)
        self.selector.report(worker.name, at, load, counters.get("stored_tokens"))

    def _checked(self, choice: Choice) -> Choice:
        if choice.cost is POLICY_FAILED:
            self.release(choice.request, failed=True)
            raise PluginFailed(
                f"the policy `{self.selector.policy.name}` failed; the router's log says where"
            )
        self._exchange.tell()
        return choice

    def _request(self, job: RoutingJob, allowed: set[str]) -> Request:
        self._exchange.listen()
        return replace(job.request, matches=job.matches(), allowed=allowed)

    async def _wait(self, job: RoutingJob, allowed: set[str]) -> Choice:
        admitted: asyncio.Future[Choice] = asyncio.get_running_loop().create_future()
        self._waiting[job.id] = job, admitted
        try:
            while not admitted.done():
                if job.id not in self.selector:
                    raise Conflict("the reservation was released while it waited")
                # The queued request refers to this very set, so it is updated in place.
                names = _names(job)
                allowed &= names
                allowed |= names
                await asyncio.wait([admitted], timeout=_RECHECK_EVERY)
            return admitted.result()
        except BaseException:
            self.release(job.id, failed=True)
            raise
        finally:
            del self._waiting[job.id]

    def _on_less_load(self) -> None:
        if self._waiting:
            self._admit()
        else:
            self._exchange.tell()

    def _admit(self) -> None:
        for choice in self.selector.admit(self._clock(), lambda asked: self._waiting[asked.id][0].matches()):
            self._waiting[choice.request][1].set_result(choice)
        self._exchange.tell()


def _names(job: RoutingJob) -> set[str]:
    return {worker.name for worker in job.workers()}


def _for_selector(workers: Sequence[FleetWorker]) -> list[Worker]:
    ranks = Counter(worker.instance for worker in workers)
    return [
        Worker(
            worker.name,
            worker.instance,
            worker.description.role,
            worker.description.accuracy if worker.state == LIVE else "at_least",  # it then matches nothing
            addressable=bool(worker.description.headers) or ranks[worker.instance] == 1,
        )
        for worker in workers
    ]
