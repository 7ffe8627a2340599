"""Workers of one role, behind the real selector."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from kvbus.replay.fleet.clock import Clock
from kvbus.replay.fleet.engine import Engine, Gaps, Sequence
from kvbus.replay.fleet.events import Bus, Feed
from kvbus.replay.fleet.job import Job
from kvbus.replay.spec import Spec
from kvbus.selection import Choice, NoWorker, Policy, QueueFull, Request, Role, Selector, Worker

_RECHECK_MS = 50


@dataclass(eq=False)
class Instance:
    """An engine with all its ranks, which start, drain and restart together."""

    name: str
    blocks: dict[str, int]  # by worker
    added_ms: float
    removed_ms: float | None = None
    engines: dict[str, Engine] = field(default_factory=dict)  # empty while it is down
    earlier_tokens: dict[str, int] = field(default_factory=dict)  # computed before its last stop
    draining: bool = False
    jobs: dict[str, Job] = field(default_factory=dict)
    turns: int = 0

    def tokens(self) -> dict[str, int]:
        return {
            name: self.earlier_tokens.get(name, 0) + (self.engines[name].tokens if self.engines else 0)
            for name in self.blocks
        }


class Pool:
    """`on_placed` must hand the sequence to the engine, now or later."""

    on_placed: Callable[[Choice, str, Engine, Sequence], None]
    on_refused: Callable[[Job], None]
    finished: Callable[[Job], None]

    def __init__(self, spec: Spec, role: Role, policy: Policy, clock: Clock, bus: Bus) -> None:
        self.spec, self.role, self.clock = spec, role, clock
        self.gaps = Gaps()
        self.instances: list[Instance] = []  # past ones too
        self.jobs: dict[str, Job] = {}
        self.waits_ms: list[float] = []  # from sending to the end of prefill, since last observed
        self.unprefilled: dict[str, Job] = {}
        self._bus = bus
        self._selector = Selector(policy, spec.selection, Random(f"{role} {spec.seed}").getrandbits(64))
        self._homes: dict[str, Instance] = {}
        self._placed: dict[str, tuple[Instance, Engine, Sequence]] = {}
        self._stranded: dict[str, Job] = {}  # while no worker is up
        self._rechecking = False
        self._job_ms = self._job_ms_at = 0.0
        for blocks in spec.pools[role]:
            self.start(self.add(blocks))

    def add(self, blocks: list[int]) -> Instance:
        name = f"{'worker' if self.role == 'aggregated' else self.role}-{len(self.instances)}"
        ranks = {f"{name}/{rank}" if len(blocks) > 1 else name: size for rank, size in enumerate(blocks)}
        self.instances.append(Instance(name, ranks, self.clock.now))
        return self.instances[-1]

    def start(self, instance: Instance) -> None:
        if instance.removed_ms is not None:
            return
        for name, blocks in instance.blocks.items():
            feed = None if self.role == "decode" else Feed(self._bus, name)
            instance.engines[name] = Engine(self, blocks, feed)
            self._homes[name] = instance
        self._announce()
        stranded, self._stranded = self._stranded, {}
        for job in stranded.values():
            self._route(job)
        self.admit()

    def stop(self, instance: Instance) -> None:
        instance.earlier_tokens = instance.tokens()
        for name, engine in instance.engines.items():
            engine.stop()
            del self._homes[name]
        instance.engines = {}
        self._announce()

    def drain(self, instance: Instance) -> None:
        instance.draining = True
        self._selector.drain(instance.name)
        if not instance.jobs and instance.removed_ms is None:
            instance.removed_ms = self.clock.now
            self.stop(instance)

    def submit(self, job: Job) -> None:
        self.job_ms()
        self.jobs[job.id] = self.unprefilled[job.id] = job
        self._route(job)

    def release(self, job: Job, *, failed: bool = False) -> None:
        """Forget the job, if it is here. It must not be in the batch of an engine that is up."""
        self.job_ms()
        if not self.jobs.pop(job.id, None):
            return
        self.unprefilled.pop(job.id, None)
        self._stranded.pop(job.id, None)
        self._selector.release(job.id, self.clock.now / 1000, failed=failed)
        if placed := self._placed.pop(job.id, None):
            instance, engine, sequence = placed
            if not engine.stopped:
                engine.free(sequence)
            del instance.jobs[job.id]
            if instance.draining:
                self.drain(instance)

    def prefilled(self, job: Job) -> None:
        self._selector.prefill_complete(job.id, self.clock.now / 1000)
        del self.unprefilled[job.id]
        if self.spec.scaler:
            self.waits_ms.append(self.clock.now - job.sent_ms)
        self.admit()

    def admit(self) -> None:
        if self._selector.waiting:
            now = self.clock.now / 1000
            for choice in self._selector.admit(now, lambda request: self._match(self.jobs[request.id])):
                self._place(choice)

    def _recheck(self) -> None:
        """Booked prefill decays with time alone, so a queue has to look again."""
        self.admit()
        self._rechecking = bool(self._selector.waiting)
        if self._rechecking:
            self.clock.after(_RECHECK_MS, self._recheck)

    def job_ms(self) -> float:
        """The number of jobs here, summed over all time so far."""
        self._job_ms += len(self.jobs) * (self.clock.now - self._job_ms_at)
        self._job_ms_at = self.clock.now
        return self._job_ms

    def _announce(self) -> None:
        self._selector.set_workers(
            Worker(name, home.name, self.role, addressable=self.spec.engine.addressable)
            for name, home in self._homes.items()
        )

    def _match(self, job: Job) -> dict[str, int]:
        return {} if self.role == "decode" else self._bus.match(job)

    def _route(self, job: Job) -> None:
        request = Request(job.id, job.entry.prompt, self._match(job), self._bus.hashes(job), role=self.role)
        try:
            choice = self._selector.submit(request, self.clock.now / 1000)
        except NoWorker:
            self._stranded[job.id] = job
        except QueueFull:
            self.on_refused(job)
        else:
            if choice:
                self._place(choice)
            elif self.spec.selection.prefill_tokens_per_second and not self._rechecking:
                self._recheck()

    def _place(self, choice: Choice) -> None:
        job, worker = self.jobs[choice.request], choice.worker
        instance = self._homes[worker]
        if not self.spec.engine.addressable:  # the engine deals requests to its ranks in turn
            worker = list(instance.engines)[instance.turns % len(instance.engines)]
            instance.turns += 1
        engine, sequence = instance.engines[worker], Sequence(job, received=self.role == "decode")
        instance.jobs[job.id] = job
        self._placed[job.id] = instance, engine, sequence
        self.on_placed(choice, worker, engine, sequence)
