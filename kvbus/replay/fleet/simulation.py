"""Plays a trace through a fleet under one policy."""

from collections.abc import Callable
from random import Random

from kvbus.replay.fleet.autoscaler import Autoscaler
from kvbus.replay.fleet.clock import Clock
from kvbus.replay.fleet.engine import Engine, Sequence
from kvbus.replay.fleet.events import Bus
from kvbus.replay.fleet.job import Job
from kvbus.replay.fleet.pool import Pool
from kvbus.replay.spec import Spec
from kvbus.replay.trace import Trace
from kvbus.selection import Choice, Policy

MOST_RETRIES = 3


class Simulation:
    def __init__(self, spec: Spec, trace: Trace, policy: Policy) -> None:
        self.spec, self.clock = spec, Clock()
        self.jobs: list[Job] = []
        self.restarts = 0
        self._trace = trace
        self._ended = 0
        self._held_back = False  # by the cap on requests in flight
        self._random = Random(f"restarts {spec.seed}")
        bus = Bus(spec, self.clock)
        self.pools = [Pool(spec, role, policy, self.clock, bus) for role in spec.pools]
        for pool in self.pools:
            pool.on_placed = self._transfer if pool.role == "decode" else self._begin
            pool.on_refused = lambda job: self._end(job, "refused")
            pool.finished = self.pools[1].submit if pool.role == "prefill" else self._complete
            if spec.scaler:
                Autoscaler(pool, spec.scaler)
        self._plan_restart()
        self.clock.at(0, self._send)

    def run(self, progress: Callable[[int], None] = lambda ended: None) -> "Simulation":
        limit, total = (self.spec.traffic.duration_s or float("inf")) * 1000, len(self._trace.entries)
        shown = 0
        while self._ended < total and self.clock.step(limit):
            if self._ended > shown + 100:
                progress(shown := self._ended)
        progress(total)
        return self

    def _send(self) -> None:
        entries, cap = self._trace.entries, self.spec.traffic.concurrency
        while len(self.jobs) < len(entries):
            entry = entries[len(self.jobs)]
            if entry.at_ms > self.clock.now:
                self.clock.at(entry.at_ms, self._send)
                return
            if cap and len(self.jobs) - self._ended >= cap:
                self._held_back = True
                return
            job = Job(str(len(self.jobs)), entry, self.clock.now, *self._trace.blocks(entry))
            self.jobs.append(job)
            if entry.fits(self.spec.longest):
                self.pools[0].submit(job)
            else:
                self._end(job, "too_long")

    def _begin(self, choice: Choice, worker: str, engine: Engine, sequence: Sequence) -> None:
        job = sequence.job
        if not job.choice:
            job.choice, job.worker, job.routed_ms = choice, worker, self.clock.now
        engine.add(sequence)

    def _transfer(self, _: Choice, worker: str, engine: Engine, sequence: Sequence) -> None:
        job, attempt = sequence.job, sequence.job.retries
        job.decode_worker = worker

        def arrive() -> None:
            if job.retries == attempt:
                self.pools[0].release(job)
                self.pools[0].admit()
                engine.add(sequence)

        self.clock.after(self.spec.transfer.ms(job.entry.prompt), arrive)

    def _complete(self, job: Job) -> None:
        self._end(job, "completed")

    def _end(self, job: Job, outcome: str) -> None:
        for pool in self.pools:
            pool.release(job, failed=outcome != "completed")
            pool.admit()
        job.outcome, job.content, job.keys = outcome, (), ()
        self._ended += 1
        if self._held_back:
            self._held_back = False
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
        jobs = list(instance.jobs.values())
        home.stop(instance)
        self.clock.after(self.spec.faults.restart_down_s * 1000, home.start, instance)
        for job in jobs:
            job.retries += 1
            for pool in self.pools:
                pool.release(job, failed=True)
        for job in jobs:  # each goes on from the tokens that it has
            if job.retries > MOST_RETRIES:
                self._end(job, "failed")
            else:
                self.pools[0].submit(job)
        for pool in self.pools:
            pool.admit()
