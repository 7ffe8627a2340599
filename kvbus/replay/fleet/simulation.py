"""Plays a trace through a fleet under one policy."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from random import Random

from kvbus.replay.fleet.accounts import Accounts
from kvbus.replay.fleet.autoscaler import Autoscaler
from kvbus.replay.fleet.events import SimulatedIndex
from kvbus.replay.fleet.pool import Pool
from kvbus.replay.fleet.request import SimulatedRequest
from kvbus.replay.fleet.routers import Routers
from kvbus.replay.spec import Spec
from kvbus.replay.trace import Trace, TraceRequest
from kvbus.selection import Policy
from kvbus.selection.dispatcher import Booking
from kvbus.sim.clock import Clock

MOST_RETRIES = 3


class Simulation:
    """One run. After `run`, the report reads its requests, pools and clock."""

    def __init__(self, spec: Spec, trace: Trace, policy: Policy) -> None:
        self.spec, self.clock = spec, Clock()
        self.requests: list[SimulatedRequest] = []
        self.restarts = 0
        self._trace = trace
        self._arrived = self._ended = 0
        self._due: deque[TraceRequest] = deque()
        self._next_turns: defaultdict[TraceRequest, list[TraceRequest]] = defaultdict(list)
        for entry in trace.entries:
            if entry.after:
                self._next_turns[entry.after].append(entry)
        self._at_concurrency_limit = False
        self._random = Random(f"restarts {spec.seed}")
        index = SimulatedIndex(spec, self.clock)
        self.accounts = Accounts(spec, index)
        self._routers = Routers(
            spec,
            policy,
            self.clock,
            index,
            on_booked=self._begin,
            on_refused=partial(self._end, outcome="refused"),
        )
        complete = partial(self._end, outcome="completed")
        self.pools = [
            Pool(
                spec,
                role,
                self.clock,
                index,
                self._routers,
                finished=self._hand_off if role == "prefill" else complete,
            )
            for role in spec.pools
        ]
        if spec.scaler:
            for pool in self.pools:
                Autoscaler(pool, spec.scaler)
        self._plan_restart()
        self.clock.at(0, self._arrive)

    def run(self, progress: Callable[[int], None] = lambda ended: None) -> "Simulation":
        limit, total = (self.spec.traffic.duration_s or float("inf")) * 1000, len(self._trace.entries)
        shown = 0
        while self._ended < total and self.clock.step(limit):
            if self._ended > shown + 100:
                progress(shown := self._ended)
        for request in self.requests:
            if request.outcome == "unfinished":
                self.accounts.ended(request)
        progress(total)
        return self

    def _arrive(self) -> None:
        """Take up the requests whose time has come."""
        entries, now = self._trace.entries, self.clock.now
        while self._arrived < len(entries) and (entry := entries[self._arrived]).at_ms <= now:
            self._arrived += 1
            if not entry.after:
                self._due.append(entry)
        if self._arrived < len(entries):
            self.clock.at(entries[self._arrived].at_ms, self._arrive)
        self._send()

    def _follow_up(self, entry: TraceRequest) -> None:
        self._due.append(entry)
        self._send()

    def _send(self) -> None:
        cap = self.spec.traffic.concurrency
        while self._due:
            if cap and len(self.requests) - self._ended >= cap:
                self._at_concurrency_limit = True
                return
            entry = self._due.popleft()
            content, keys = self._trace.blocks(entry)
            request = SimulatedRequest(
                id=str(len(self.requests)),
                entry=entry,
                sent_ms=self.clock.now,
                content=content,
                keys=keys,
                prompt=entry.prompt,
                output=entry.output,
            )
            self.requests.append(request)
            if entry.fits(self.spec.longest):
                self._submit(request)
            else:
                self._end(request, "too_long")

    def _submit(self, request: SimulatedRequest) -> None:
        for pool in self.pools:  # while it waits in a router, it waits for a worker of each
            pool.enter(request)
        self._routers.submit(request)

    def _begin(self, request: SimulatedRequest, booking: Booking) -> None:
        """Start the request where its prompt is computed."""
        first, last = self.pools[0], self.pools[-1]
        choice = booking.prefill or booking.choice
        request.skipped_hand_off = last.role == "decode" and not booking.prefill
        if booking.prefill:
            last.leave(request)
            request.decode_worker = last.place(request, booking.choice.worker, received=True).worker
            placed = first.place(request, choice.worker)
        else:
            placed = last.place(request, choice.worker)
            if request.skipped_hand_off:
                first.leave(request)
                request.decode_worker = placed.worker
        if not request.choice:
            request.choice = choice
            request.worker = placed.worker
            request.routed_ms = self.clock.now
        self.accounts.routed(request, placed.worker)
        placed.engine.add(placed.sequence)

    def _hand_off(self, request: SimulatedRequest) -> None:
        prefill_pool, decode_pool = self.pools
        placed = decode_pool.placed[request.id]
        if placed.engine.stopped:  # since the request was booked there
            self._retry([request])
            return

        def arrive() -> None:
            if decode_pool.placed.get(request.id) is placed:
                prefill_pool.release(request)
                placed.engine.add(placed.sequence)

        decode_pool.enter(request)
        self.clock.after(self.spec.transfer.ms(request.entry.prompt), arrive)

    def _release(self, request: SimulatedRequest, *, failed: bool) -> None:
        self._routers.release(request, failed=failed)
        for pool in self.pools:
            pool.release(request)

    def _end(self, request: SimulatedRequest, outcome: str) -> None:
        self._release(request, failed=outcome != "completed")
        request.outcome, request.content, request.keys = outcome, (), ()
        self.accounts.ended(request)
        self._ended += 1
        for entry in self._next_turns.pop(request.entry, ()):
            wait_ms = max(entry.at_ms - self.clock.now, 0) if entry.delay_ms is None else entry.delay_ms
            self.clock.after(wait_ms, self._follow_up, entry)
        if self._at_concurrency_limit:
            self._at_concurrency_limit = False
            self.clock.after(0, self._send)

    def _plan_restart(self) -> None:
        if every := self.spec.faults.restart_every_s:
            self.clock.after(every * 1000, self._restart)

    def _restart(self) -> None:
        self._plan_restart()
        up = [(pool, instance) for pool in self.pools for instance in pool.instances if instance.engines]
        if not up:
            return
        self.restarts += 1
        home, instance = self._random.choice(up)
        # A request that is only booked on a decode worker finds out when its prefill ends.
        requests = [request for request in instance.requests.values() if request.id in home.requests]
        home.stop(instance)
        self.clock.after(self.spec.faults.restart_down_s * 1000, home.start, instance)
        self._retry(requests)

    def _retry(self, requests: list[SimulatedRequest]) -> None:
        for request in requests:
            request.retries += 1
            self._release(request, failed=True)
        for request in requests:  # a retry keeps the tokens that it has already generated
            if request.retries > MOST_RETRIES:
                self._end(request, "failed")
            else:
                self._submit(request)
