"""The simulated routers: the real dispatcher for each, on the simulated clock and a simulated bus."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from kvbus.base.terms import EngineLoad
from kvbus.replay.fleet.events import SimulatedIndex
from kvbus.replay.fleet.request import SimulatedRequest
from kvbus.replay.spec import Spec
from kvbus.selection import NoWorker, Policy, QueueFull, Request, Role, Selector, Worker
from kvbus.selection.admission.waiter import Waiter
from kvbus.selection.dispatcher import Booking, Dispatcher
from kvbus.selection.exchange import Figures
from kvbus.selection.jobs import Job, Pair
from kvbus.sim.clock import Clock
from kvbus.stream.messages import Booked

_TICK_MS = 250  # as often as a router looks at its fleet
_QUICK_TICK_MS = 50  # if requests may wait for booked prefill that falls with time


class LoadReport(NamedTuple):
    worker: str
    load: EngineLoad
    stored_tokens: int  # all that it has ever stored


class _BusEnd:
    """One router's end of the bus on which routers tell each other their bookings."""

    def __init__(self, clock: Clock, lag_ms: float) -> None:
        self.heard_bookings: deque[tuple[Booked, float]] = deque()
        self.others: Sequence[_BusEnd] = ()
        self._clock = clock
        self._lag_ms = lag_ms

    def send_bookings(self, router: int, loads: Mapping[str, Figures]) -> None:
        if self.others:
            sent = [Booked(name, 0, 0, router, *figures) for name, figures in loads.items()]
            self._clock.after(self._lag_ms, self._deliver, sent)

    def _deliver(self, sent: Sequence[Booked]) -> None:
        for other in self.others:
            other.heard_bookings.extend((booked, self._clock.now / 1000) for booked in sent)


@dataclass(slots=True)
class _Routed:
    """A request that one of the routers has."""

    request: SimulatedRequest
    dispatcher: Dispatcher
    waiter: Waiter
    booking: Booking | None = None


class Routers:
    """Gives each request to one router at random, which books it now or later, or refuses it."""

    def __init__(
        self,
        spec: Spec,
        policy: Policy,
        clock: Clock,
        index: SimulatedIndex,
        *,
        on_booked: Callable[[SimulatedRequest, Booking], None],
        on_refused: Callable[[SimulatedRequest], None],
    ) -> None:
        self._spec = spec
        self._clock = clock
        self._index = index
        self._on_booked = on_booked
        self._on_refused = on_refused
        self._random = Random(f"{next(iter(spec.pools))} {spec.seed}")
        ends = [_BusEnd(clock, spec.routers.exchange_lag_ms) for _ in range(spec.routers.count)]
        for end in ends if spec.routers.exchange else ():
            end.others = [other for other in ends if other is not end]
        self._dispatchers = [
            Dispatcher(
                Selector(policy, spec.selection, self._random.getrandbits(64)), self._seconds, end, number
            )
            for number, end in enumerate(ends)
        ]
        self._instances: dict[Role, Mapping[str, str]] = {
            role: {} for role in spec.pools
        }  # by role and worker
        self._draining: set[str] = set()
        self._known_incomplete = 0
        self._routed: dict[str, _Routed] = {}
        self._without_worker: dict[str, _Routed] = {}
        self._is_ticking = False

    def set_workers(self, role: Role, instances: Mapping[str, str]) -> None:
        """Replace the workers of this role. `instances` gives the name of each worker's engine."""
        self._instances[role] = instances
        self._update_selectors()

    def route_those_without_worker(self) -> None:
        """Call this when an engine has started. Clients are taken to try again for as long as there is none."""
        stranded, self._without_worker = self._without_worker, {}
        for routed in stranded.values():
            self._try(routed)
        for dispatcher in self._dispatchers:
            dispatcher.tick()

    def drain(self, instance: str) -> None:
        self._draining.add(instance)
        for dispatcher in self._dispatchers:
            dispatcher.selector.drain(instance)

    def report(self, reports: Sequence[LoadReport], at_ms: float) -> None:
        for dispatcher in self._dispatchers:
            for worker, load, stored_tokens in reports:
                dispatcher.selector.report(worker, at_ms / 1000, load, stored_tokens)

    def submit(self, request: SimulatedRequest) -> None:
        waiter = Waiter(self._job(request, with_matches=False))
        routed = self._routed[request.id] = _Routed(request, self._random.choice(self._dispatchers), waiter)
        waiter.wake = partial(self._clock.after, 0, self._on_woken, request.id)
        if not self._is_ticking:
            self._tick()
        if len(self._dispatchers) > 1 and (pause := routed.dispatcher.pause_for(self._job(request))):
            self._clock.after(1000 * pause, self._after_pause, routed)
        else:
            self._try(routed)

    def prefill_answered(self, request: SimulatedRequest) -> None:
        routed = self._routed[request.id]
        assert routed.booking
        assert routed.booking.prefill
        _report_hit(routed, routed.booking.prefill.request)
        routed.dispatcher.release(routed.booking.prefill.request)

    def first_token(self, request: SimulatedRequest) -> None:
        self._routed[request.id].dispatcher.prefill_complete(request.id)

    def release(self, request: SimulatedRequest, *, failed: bool) -> None:
        """Forget the request, if a router has it."""
        self._without_worker.pop(request.id, None)
        if routed := self._routed.pop(request.id, None):
            if routed.booking and routed.booking.prefill:
                routed.dispatcher.release(routed.booking.prefill.request, failed=failed)
            elif not failed:
                _report_hit(routed, request.id)
            routed.dispatcher.release(request.id, failed=failed)

    def _after_pause(self, routed: _Routed) -> None:
        if self._routed.get(routed.request.id) is routed:
            self._try(routed)

    def _on_woken(self, request: str) -> None:
        if not (routed := self._routed.get(request)):
            return
        if routed.waiter.ended == "displaced":
            self._on_refused(routed.request)
        elif routed.dispatcher.selector.turns.has(routed.waiter):
            self._try(routed)

    def _try(self, routed: _Routed) -> None:
        """The router's admission and placement."""
        routed.waiter.job = self._job(routed.request)
        if len(self._index.incomplete) != self._known_incomplete:
            self._update_selectors()
        try:
            if job := routed.dispatcher.admit(routed.waiter):
                routed.booking = routed.dispatcher.book(job)
        except NoWorker:
            self._without_worker[routed.request.id] = routed
        except QueueFull:
            self._on_refused(routed.request)
        if routed.booking:
            routed.request.wait_reason = routed.waiter.reason or routed.request.wait_reason
            self._on_booked(routed.request, routed.booking)

    def _job(self, request: SimulatedRequest, *, with_matches: bool = True) -> Job:
        matches = self._index.match(request) if with_matches else {}
        hashes = self._index.hashes(request) if with_matches else ()
        entry = request.entry
        asked = Request(
            request.id,
            entry.prompt,
            matches,
            hashes,
            tenant=entry.tenant,
            weight=entry.weight,
            priority=entry.priority,
        )
        if "aggregated" in self._instances:
            return Job(asked)
        prefill, decode = self._instances["prefill"], self._instances["decode"]
        whole = replace(asked, allowed=(), whole_on_decode=True)
        if self._draining.issuperset(prefill.values()):  # then a decode worker serves alone
            return Job(replace(whole, allowed=decode))
        return Job(whole, [Pair(prefill, decode)], decode_alone=decode)

    def _update_selectors(self) -> None:
        incomplete = self._index.incomplete
        self._known_incomplete = len(incomplete)
        workers = [
            Worker(
                name,
                instance,
                role,
                "at_least" if name in incomplete else "exact",
                self._spec.engine.addressable,
            )
            for role, instances in self._instances.items()
            for name, instance in instances.items()
        ]
        for dispatcher in self._dispatchers:
            dispatcher.set_workers(workers, announcers=[worker.name for worker in workers[:1]])

    def _tick(self) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.tick()
        self._is_ticking = bool(self._routed)
        if self._is_ticking:
            selection = self._spec.selection
            is_quick = selection.has_limits and selection.prefill_tokens_per_second
            self._clock.after(_QUICK_TICK_MS if is_quick else _TICK_MS, self._tick)

    def _seconds(self) -> float:
        return self._clock.now / 1000


def _report_hit(routed: _Routed, booking: str) -> None:
    """Give the selector what a real answer's `usage` has."""
    request = routed.request
    if request.cached_tokens is not None and not request.retries:
        routed.dispatcher.selector.report_hit(booking, request.entry.prompt, request.cached_tokens)
