"""The engines of one role, and the requests that they have."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbus.replay.fleet.events import EventChannel, SimulatedIndex
from kvbus.replay.fleet.request import SimulatedRequest, SimulatedSequence, SimulatedWorker
from kvbus.replay.fleet.routers import LoadReport, Routers
from kvbus.replay.fleet.token_intervals import TokenIntervals
from kvbus.replay.spec import Spec
from kvbus.selection import Role
from kvbus.sim.clock import Clock
from kvbus.sim.scheduler import ScheduledSequence, Scheduler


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


class Placed(NamedTuple):
    """Where a request runs. Add the sequence to the engine when it gets there."""

    worker: str
    instance: SimulatedInstance
    engine: SimulatedWorker
    sequence: SimulatedSequence


class Pool:
    """Starts, stops and drains engines, and tells the routers of them and of their load.

    Attributes:
        requests: Those that wait for one of its workers or have reached one, which is what an autoscaler sees.
        placed: By request, including those that are booked here and still on a prefill worker.
        finished: Is given each request whose work here is done.
    """

    def __init__(
        self,
        spec: Spec,
        role: Role,
        clock: Clock,
        index: SimulatedIndex,
        routers: Routers,
        *,
        finished: Callable[[SimulatedRequest], None],
    ) -> None:
        self.spec = spec
        self.role = role
        self.clock = clock
        self.finished = finished
        self.token_intervals = TokenIntervals()
        self.instances: list[SimulatedInstance] = []  # including those that have been removed
        self.requests: dict[str, SimulatedRequest] = {}
        self.placed: dict[str, Placed] = {}
        self.waits_ms: list[float] = []  # times to the end of prefill, since the autoscaler last looked
        self.awaiting_prefill: dict[str, SimulatedRequest] = {}
        self._index = index
        self._routers = routers
        self._is_reporting = False
        self._instance_of: dict[str, SimulatedInstance] = {}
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
            channel = EventChannel(self._index, name, blocks, self.role) if is_indexed else None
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
        self._list_workers()
        self._routers.report(self._reports(instance), self.clock.now)
        self._routers.route_those_without_worker()

    def stop(self, instance: SimulatedInstance) -> None:
        instance.earlier_tokens = instance.tokens()
        for name, engine in instance.engines.items():
            engine.stop()
            del self._instance_of[name]
        instance.engines = {}
        self._list_workers()

    def drain(self, instance: SimulatedInstance) -> None:
        instance.draining = True
        self._routers.drain(instance.name)
        if not instance.requests and instance.removed_ms is None:
            instance.removed_ms = self.clock.now
            self.stop(instance)

    def enter(self, request: SimulatedRequest) -> None:
        self.request_ms()
        self.requests[request.id] = self.awaiting_prefill[request.id] = request
        if not self._is_reporting:
            self._is_reporting = True
            self.clock.after(self.spec.routers.report_interval_s * 1000, self._report)

    def leave(self, request: SimulatedRequest) -> None:
        self.request_ms()
        self.requests.pop(request.id, None)
        self.awaiting_prefill.pop(request.id, None)

    def place(self, request: SimulatedRequest, worker: str, *, received: bool = False) -> Placed:
        """Take a request that a router has booked on this worker. A `received` one gets its prompt's cache."""
        instance = self._instance_of[worker]
        if not self.spec.engine.addressable:  # the engine deals requests to its ranks in turn
            worker = list(instance.engines)[instance.turns % len(instance.engines)]
            instance.turns += 1
        instance.requests[request.id] = request
        sequence = ScheduledSequence(request, received=received)
        placed = self.placed[request.id] = Placed(worker, instance, instance.engines[worker], sequence)
        return placed

    def release(self, request: SimulatedRequest) -> None:
        """Forget the request, if it is here. It must not be in the batch of a worker that is still up."""
        self.leave(request)
        if placed := self.placed.pop(request.id, None):
            if not placed.engine.stopped:
                placed.engine.free(placed.sequence)
            del placed.instance.requests[request.id]
            if placed.instance.draining:
                self.drain(placed.instance)

    def generated(self, requests: list[SimulatedRequest], passes: int, first_ms: float) -> None:
        self.token_intervals.record(requests, passes, first_ms, self.clock.now)

    def prefilled(self, request: SimulatedRequest) -> None:
        if request.lookup:
            request.lookup.computed()
        if self.role == "prefill":
            self._routers.prefill_answered(request)
        else:
            self._routers.first_token(request)
        del self.awaiting_prefill[request.id]
        if self.spec.scaler:
            self.waits_ms.append(self.clock.now - request.sent_ms)

    def request_ms(self) -> float:
        """Return the number of requests in the pool, integrated over all the time so far."""
        self._request_ms += len(self.requests) * (self.clock.now - self._request_ms_at)
        self._request_ms_at = self.clock.now
        return self._request_ms

    def _list_workers(self) -> None:
        self._routers.set_workers(self.role, {name: home.name for name, home in self._instance_of.items()})

    def _report(self) -> None:
        """Read every worker's load. The routers hear of it later. An idle pool has nothing new to report."""
        settings = self.spec.routers
        reports = [report for instance in self.instances for report in self._reports(instance)]
        self.clock.after(settings.report_lag_s * 1000, self._routers.report, reports, self.clock.now)
        self._is_reporting = bool(self.requests)
        if self._is_reporting:
            self.clock.after(settings.report_interval_s * 1000, self._report)

    def _reports(self, instance: SimulatedInstance) -> list[LoadReport]:
        return [
            LoadReport(name, engine.load(), engine.stored_tokens) for name, engine in instance.engines.items()
        ]
