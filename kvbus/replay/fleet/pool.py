"""Workers of one role, behind a real selector for each router."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import TypeAlias

from kvbus.base.terms import EngineLoad
from kvbus.replay.fleet.events import EventChannel, SimulatedIndex
from kvbus.replay.fleet.request import SimulatedRequest, SimulatedSequence, SimulatedWorker
from kvbus.replay.fleet.token_intervals import TokenIntervals
from kvbus.replay.spec import Spec
from kvbus.selection import Choice, Load, NoWorker, Policy, QueueFull, Request, Role, Selector, Worker
from kvbus.sim.clock import Clock
from kvbus.sim.scheduler import ScheduledSequence, Scheduler

_RECHECK_MS, _REPEAT_MS = 50, 1000
_Report: TypeAlias = tuple[str, EngineLoad, int]  # a worker, its load, and all the tokens that it has stored


@dataclass(eq=False)
class SimulatedInstance:
    """An engine with all its ranks, which start, drain and restart together."""

    name: str
    blocks: dict[str, int]  # by worker
    added_ms: float
    removed_ms: float | None = None
    engines: dict[str, SimulatedWorker] = field(default_factory=dict)  # empty while it is down
    earlier_tokens: dict[str, int] = field(default_factory=dict)  # computed before its last stop
    draining: bool = False
    requests: dict[str, SimulatedRequest] = field(default_factory=dict)
    turns: int = 0

    def tokens(self) -> dict[str, int]:
        return {
            name: self.earlier_tokens.get(name, 0) + (self.engines[name].tokens if self.engines else 0)
            for name in self.blocks
        }


class Pool:
    """The workers of one role, and the selectors that route requests to them.

    The simulation sets the three callbacks. `on_placed` must add the sequence to its worker, now or later.
    """

    on_placed: Callable[[Choice, str, SimulatedWorker, SimulatedSequence], None]
    on_refused: Callable[[SimulatedRequest], None]
    finished: Callable[[SimulatedRequest], None]

    def __init__(self, spec: Spec, role: Role, policy: Policy, clock: Clock, index: SimulatedIndex) -> None:
        self.spec, self.role, self.clock = spec, role, clock
        self.token_intervals = TokenIntervals()
        self.instances: list[SimulatedInstance] = []  # including those that have been removed
        self.requests: dict[str, SimulatedRequest] = {}
        self.waits_ms: list[float] = []  # times to the end of prefill, since the autoscaler last looked
        self.awaiting_prefill: dict[str, SimulatedRequest] = {}
        self._index = index
        self._random = Random(f"{role} {spec.seed}")
        self._selectors = [
            Selector(policy, spec.selection, self._random.getrandbits(64)) for _ in range(spec.routers.count)
        ]
        self._selector_of: dict[str, Selector] = {}  # by request
        self._reporting = self._repeating = False
        self._known_incomplete = 0
        self._instance_of: dict[str, SimulatedInstance] = {}
        self._placed: dict[str, tuple[SimulatedInstance, SimulatedWorker, SimulatedSequence]] = {}
        self._awaiting_worker: dict[str, SimulatedRequest] = {}
        self._rechecking = False
        self._request_ms = self._request_ms_at = 0.0
        for blocks in spec.pools[role]:
            self.start(self.add(blocks))

    def add(self, blocks: list[int]) -> SimulatedInstance:
        name = f"{'worker' if self.role == 'aggregated' else self.role}-{len(self.instances)}"
        ranks = {f"{name}/{rank}" if len(blocks) > 1 else name: size for rank, size in enumerate(blocks)}
        self.instances.append(SimulatedInstance(name, ranks, self.clock.now))
        return self.instances[-1]

    def start(self, instance: SimulatedInstance) -> None:
        if instance.removed_ms is not None:
            return
        for name, blocks in instance.blocks.items():
            is_indexed = self.role != "decode" or self.spec.selection.decode_tail_tokens
            channel = EventChannel(self._index, name) if is_indexed else None
            instance.engines[name] = Scheduler(
                self.clock,
                self.spec.engine,
                self.spec.timing,
                blocks=blocks,
                progress=self,
                events=channel,
                prefill_only=self.role == "prefill",
                until_ms=(self.spec.traffic.duration_s or math.inf) * 1000,
            )
            self._instance_of[name] = instance
        self._update_selectors()
        self._deliver_reports(self._reports(instance), self.clock.now)
        awaiting, self._awaiting_worker = self._awaiting_worker, {}
        for request in awaiting.values():
            self._route(request)
        self.admit()

    def stop(self, instance: SimulatedInstance) -> None:
        instance.earlier_tokens = instance.tokens()
        for name, engine in instance.engines.items():
            engine.stop()
            del self._instance_of[name]
        instance.engines = {}
        self._update_selectors()

    def drain(self, instance: SimulatedInstance) -> None:
        instance.draining = True
        for selector in self._selectors:
            selector.drain(instance.name)
        if not instance.requests and instance.removed_ms is None:
            instance.removed_ms = self.clock.now
            self.stop(instance)

    def submit(self, request: SimulatedRequest) -> None:
        self._take(request, self._random.choice(self._selectors))
        self._route(request)
        self._keep_reporting()

    def submit_if_held(self, request: SimulatedRequest) -> bool:
        """Serve the whole request on a decode worker that has nearly all of its prompt, if there is one."""
        if not self.spec.selection.decode_tail_tokens:
            return False
        selector, now = self._random.choice(self._selectors), self.clock.now / 1000
        asked = Request(
            request.id, request.entry.prompt, self._index.match(request), self._index.hashes(request)
        )
        if not (holder := selector.decode_holder(asked, now)):
            return False
        self._take(request, selector)
        self._place(selector.book_on(holder, asked, now), is_whole=True)
        self._exchange()
        self._keep_reporting()
        return True

    def _take(self, request: SimulatedRequest, selector: Selector) -> None:
        self.request_ms()
        self.requests[request.id] = self.awaiting_prefill[request.id] = request
        self._selector_of[request.id] = selector

    def _keep_reporting(self) -> None:
        if not self._repeating and len(self._selectors) > 1:
            self._repeat_bookings()
        if not self._reporting:
            self._reporting = True
            self.clock.after(self.spec.routers.report_interval_s * 1000, self._report)

    def release(self, request: SimulatedRequest, *, failed: bool = False) -> None:
        """Forget the request, if it is here. It must not be in the batch of a worker that is still up."""
        self.request_ms()
        if not self.requests.pop(request.id, None):
            return
        self.awaiting_prefill.pop(request.id, None)
        self._awaiting_worker.pop(request.id, None)
        self._selector_of.pop(request.id).release(request.id, self.clock.now / 1000, failed=failed)
        if placed := self._placed.pop(request.id, None):
            instance, engine, sequence = placed
            if not engine.stopped:
                engine.free(sequence)
            del instance.requests[request.id]
            if instance.draining:
                self.drain(instance)

    def generated(self, requests: list[SimulatedRequest], passes: int, first_ms: float) -> None:
        self.token_intervals.record(requests, passes, first_ms, self.clock.now)

    def prefilled(self, request: SimulatedRequest) -> None:
        self._selector_of[request.id].prefill_complete(request.id, self.clock.now / 1000)
        del self.awaiting_prefill[request.id]
        if self.spec.scaler:
            self.waits_ms.append(self.clock.now - request.sent_ms)
        self.admit()

    def admit(self) -> None:
        for selector in self._selectors:
            if selector.waiting:
                now = self.clock.now / 1000
                for choice in selector.admit(now, lambda queued: self._match(self.requests[queued.id])):
                    self._place(choice)
        self._exchange()

    def _exchange(self, *, repeat: bool = False) -> None:
        """Have each router tell the others of its bookings: those that have changed, or all."""
        routers, now = self.spec.routers, self.clock.now / 1000
        for sender in self._selectors if routers.count > 1 and routers.exchange else ():
            if loads := sender.loads(now) if repeat else sender.changed_loads(now):
                self.clock.after(routers.exchange_lag_ms, self._deliver_bookings, sender, loads)

    def _deliver_bookings(self, sender: Selector, loads: dict[str, Load]) -> None:
        for selector in self._selectors:
            for name, load in loads.items() if selector is not sender else ():
                selector.report_bookings(name, sender, load, self.clock.now / 1000)

    def _repeat_bookings(self) -> None:
        self._exchange(repeat=True)
        self._repeating = bool(self.requests)
        if self._repeating:
            self.clock.after(_REPEAT_MS, self._repeat_bookings)

    def _report(self) -> None:
        """Read every worker's load. The routers hear of it later. An idle pool has nothing new to report."""
        routers = self.spec.routers
        reports = [report for instance in self.instances for report in self._reports(instance)]
        self.clock.after(routers.report_lag_s * 1000, self._deliver_reports, reports, self.clock.now)
        self._reporting = bool(self.requests)
        if self._reporting:
            self.clock.after(routers.report_interval_s * 1000, self._report)

    def _reports(self, instance: SimulatedInstance) -> list[_Report]:
        return [(name, engine.load(), engine.stored_tokens) for name, engine in instance.engines.items()]

    def _deliver_reports(self, reports: list[_Report], at_ms: float) -> None:
        for selector in self._selectors:
            for name, load, stored_tokens in reports:
                selector.report(name, at_ms / 1000, load, stored_tokens)

    def _recheck(self) -> None:
        """Try the queue again at intervals, since booked prefill falls with time and not only on events."""
        self.admit()
        self._rechecking = any(selector.waiting for selector in self._selectors)
        if self._rechecking:
            self.clock.after(_RECHECK_MS, self._recheck)

    def request_ms(self) -> float:
        """Return the number of requests in the pool, integrated over all the time so far."""
        self._request_ms += len(self.requests) * (self.clock.now - self._request_ms_at)
        self._request_ms_at = self.clock.now
        return self._request_ms

    def _update_selectors(self) -> None:
        incomplete, addressable = self._index.incomplete, self.spec.engine.addressable
        self._known_incomplete = len(incomplete)
        workers = [
            Worker(name, home.name, self.role, "at_least" if name in incomplete else "exact", addressable)
            for name, home in self._instance_of.items()
        ]
        for selector in self._selectors:
            selector.set_workers(workers)

    def _match(self, request: SimulatedRequest) -> dict[str, int]:
        return {} if self.role == "decode" else self._index.match(request)

    def _route(self, request: SimulatedRequest) -> None:
        asked = Request(
            request.id,
            request.entry.prompt,
            self._match(request),
            self._index.hashes(request),
            role=self.role,
        )
        if len(self._index.incomplete) != self._known_incomplete:
            self._update_selectors()
        try:
            choice = self._selector_of[request.id].submit(asked, self.clock.now / 1000)
        except NoWorker:
            self._awaiting_worker[request.id] = request
        except QueueFull:
            self.on_refused(request)
        else:
            if choice:
                self._place(choice)
                self._exchange()
            elif self.spec.selection.prefill_tokens_per_second and not self._rechecking:
                self._recheck()

    def _place(self, choice: Choice, *, is_whole: bool = False) -> None:
        request, worker = self.requests[choice.request], choice.worker
        instance = self._instance_of[worker]
        if not self.spec.engine.addressable:  # the engine deals requests to its ranks in turn
            worker = list(instance.engines)[instance.turns % len(instance.engines)]
            instance.turns += 1
        engine, sequence = (
            instance.engines[worker],
            ScheduledSequence(request, received=self.role == "decode" and not is_whole),
        )
        instance.requests[request.id] = request
        self._placed[request.id] = instance, engine, sequence
        self.on_placed(choice, worker, engine, sequence)
