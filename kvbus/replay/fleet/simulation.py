"""Plays a trace through a fleet under one policy."""

from collections import defaultdict, deque
from collections.abc import Callable
from random import Random

from kvbus.replay.fleet.autoscaler import Autoscaler
from kvbus.replay.fleet.events import SimulatedIndex
from kvbus.replay.fleet.pool import Pool
from kvbus.replay.fleet.request import SimulatedRequest, SimulatedSequence, SimulatedWorker
from kvbus.replay.spec import Spec
from kvbus.replay.trace import Trace, TraceRequest
from kvbus.selection import Choice, Policy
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
        self.pools = [Pool(spec, role, policy, self.clock, index) for role in spec.pools]
        for pool in self.pools:
            pool.on_placed = self._on_decode_worker if pool.role == "decode" else self._begin
            pool.on_refused = lambda request: self._end(request, "refused")
            pool.finished = self.pools[1].submit if pool.role == "prefill" else self._complete
            if spec.scaler:
                Autoscaler(pool, spec.scaler)
        self._plan_restart()
        self.clock.at(0, self._arrive)

    def run(self, progress: Callable[[int], None] = lambda ended: None) -> "Simulation":
        limit, total = (self.spec.traffic.duration_s or float("inf")) * 1000, len(self._trace.entries)
        shown = 0
        while self._ended < total and self.clock.step(limit):
            if self._ended > shown + 100:
                progress(shown := self._ended)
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
        request.skipped_hand_off = len(self.pools) > 1 and self.pools[1].submit_if_held(request)
        if not request.skipped_hand_off:
            self.pools[0].submit(request)

    def _begin(
        self, choice: Choice, worker: str, engine: SimulatedWorker, sequence: SimulatedSequence
    ) -> None:
        request = sequence.request
        if not request.choice:
            request.choice, request.worker, request.routed_ms = choice, worker, self.clock.now
        engine.add(sequence)

    def _on_decode_worker(
        self, choice: Choice, worker: str, engine: SimulatedWorker, sequence: SimulatedSequence
    ) -> None:
        request, attempt = sequence.request, sequence.request.retries
        request.decode_worker = worker
        if not sequence.received:
            self._begin(choice, worker, engine, sequence)
            return

        def arrive() -> None:
            if request.retries == attempt:
                self.pools[0].release(request)
                self.pools[0].admit()
                engine.add(sequence)

        self.clock.after(self.spec.transfer.ms(request.entry.prompt), arrive)

    def _complete(self, request: SimulatedRequest) -> None:
        self._end(request, "completed")

    def _end(self, request: SimulatedRequest, outcome: str) -> None:
        for pool in self.pools:
            pool.release(request, failed=outcome != "completed")
            pool.admit()
        request.outcome, request.content, request.keys = outcome, (), ()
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
        requests = list(instance.requests.values())
        home.stop(instance)
        self.clock.after(self.spec.faults.restart_down_s * 1000, home.start, instance)
        for request in requests:
            request.retries += 1
            for pool in self.pools:
                pool.release(request, failed=True)
        for request in requests:  # a retry keeps the tokens that it has already generated
            if request.retries > MOST_RETRIES:
                self._end(request, "failed")
            else:
                self._submit(request)
        for pool in self.pools:
            pool.admit()
