"""One rank's scheduler: continuous batching with chunked prefill and preemption, after vLLM's."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Protocol

from kvbus.replay.fleet.cache import Cache
from kvbus.replay.fleet.clock import Clock
from kvbus.replay.fleet.events import Event, Feed, Stored
from kvbus.replay.fleet.job import Job
from kvbus.replay.spec import Spec


@dataclass(slots=True, eq=False)
class Sequence:
    job: Job
    received: bool = False  # its prompt's cache came from a prefill worker
    prefilled: bool = False
    computed: int = 0  # tokens in the cache
    shared: int = 0  # the blocks of its prompt that it uses
    private: int = 0


@dataclass
class Gaps:
    """The times between tokens, to a hundredth of a millisecond."""

    counts: Counter[int] = field(default_factory=Counter)
    total_ms: float = 0.0
    tokens: int = 0

    def add(self, ms: float, times: int) -> None:
        self.counts[round(ms * 100)] += times
        self.total_ms += ms * times
        self.tokens += times


class Owner(Protocol):
    spec: Spec
    clock: Clock
    gaps: Gaps

    @property
    def role(self) -> str: ...
    def prefilled(self, job: Job) -> None: ...
    def finished(self, job: Job) -> None: ...


@dataclass(slots=True)
class _Run:
    """One pass, or a stretch of passes that only decode."""

    start_ms: float
    batch: list[tuple[Sequence, int]]
    prefill_ms: float
    decoding: int
    context: int
    passes: int = 1


class Engine:
    longest_stretch = 1 << 30

    def __init__(self, owner: Owner, blocks: int, feed: Feed | None) -> None:
        self.tokens = 0
        """How many it has computed."""
        self._owner, self._clock, self._feed = owner, owner.clock, feed
        self._limits, self._timing = owner.spec.engine, owner.spec.timing
        self._block = self._limits.block_size
        self._cache = Cache(blocks)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._events: list[Event] = []
        self._run: _Run | None = None
        self._awake = False
        self.stopped = False

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)
        self._wake()
        if (run := self._run) and run.passes > 1:  # cut the stretch short, after the pass that is under way
            passes = self._passes_to(run, self._clock.now)
            if passes < run.passes:
                run.passes = passes
                self._clock.at(self._end_ms(run, passes), self._end, run)

    def free(self, sequence: Sequence) -> None:
        """Give back its blocks, which a finished prefill keeps until they have been sent on."""
        whole = max(sequence.computed // self._block - sequence.shared, 0)
        self._cache.release(sequence.job.keys, sequence.shared, sequence.private, whole)
        sequence.computed = sequence.shared = sequence.private = 0
        self._wake()

    def stop(self) -> None:
        self.stopped, self._run, self._cache = True, None, Cache(0)
        if self._feed:
            self._feed.close()

    def _wake(self) -> None:
        if not self._awake:  # through the clock, so that requests of one instant share a pass
            self._awake = True
            self._clock.after(0, self._start)

    def _start(self) -> None:
        if self.stopped:
            return
        batch, preempted = self._schedule()
        if not batch:
            self._awake = False
            return
        prefill = attended = decoding = context = 0
        for sequence, tokens in batch:
            if sequence.computed + 1 == sequence.job.entry.prompt + sequence.job.made:
                decoding += 1
                context += sequence.computed + 1
            else:
                prefill += tokens
                attended += tokens * sequence.computed
        run = _Run(self._clock.now, batch, self._timing.prefill(prefill, attended), decoding, context)
        if not prefill and not preempted and all(sequence.prefilled for sequence, _ in batch):
            # Nothing changes until a request ends or arrives, or the cache may fill.
            run.passes = min(
                min(sequence.job.entry.output - sequence.job.made for sequence, _ in batch),
                1 + self._cache.room // len(batch) * self._block,
                self.longest_stretch,
            )
            if (limit_s := self._owner.spec.traffic.duration_s) and run.passes > 1:
                run.passes = max(self._passes_to(run, limit_s * 1000) - 1, 1)  # so that its tokens count
        self._run = run
        self._clock.at(self._end_ms(run, run.passes), self._end, run)

    def _end_ms(self, run: _Run, passes: int) -> float:
        return run.start_ms + run.prefill_ms + self._timing.decode(run.decoding, run.context, passes)

    def _passes_to(self, run: _Run, ms: float) -> int:
        """The first of its passes to end at or after this time, or one more than it has."""
        return bisect_left(range(run.passes + 1), ms, 1, key=lambda passes: self._end_ms(run, passes))

    def _schedule(self) -> tuple[list[tuple[Sequence, int]], bool]:
        running, budget = self._running, self._limits.batch_tokens
        batch: list[tuple[Sequence, int]] = []
        preempted = False
        while len(batch) < len(running) and budget:
            sequence = running[len(batch)]
            tokens = min(sequence.job.entry.prompt + sequence.job.made - sequence.computed, budget)
            if self._grow(sequence, sequence.computed + tokens):
                batch.append((sequence, tokens))
                budget -= tokens
            else:
                preempted = True
                self._preempt(running.pop())
        while self._waiting and budget and not preempted and len(running) < self._limits.max_sequences:
            if not (tokens := self._admit(self._waiting[0], budget)):
                break
            running.append(self._waiting.popleft())
            batch.append((running[-1], tokens))
            budget -= tokens
        if preempted and not batch:
            return self._schedule()
        return batch, preempted

    def _admit(self, sequence: Sequence, budget: int) -> int:
        job, block = sequence.job, self._block
        length = job.entry.prompt + job.made
        if -(-length // block) - self._cache.in_use(job.keys) > self._cache.room:
            return 0
        if sequence.received:
            sequence.computed = job.entry.prompt - 1
        else:
            reusable = min((length - 1) // block, len(job.keys))
            sequence.computed = self._cache.held(job.keys, reusable) * block
            if job.cached_tokens is None:
                job.cached_tokens = sequence.computed
        tokens = min(length - sequence.computed, budget)
        self._grow(sequence, sequence.computed + tokens)
        return tokens

    def _preempt(self, sequence: Sequence) -> None:
        self.free(sequence)
        sequence.received = False
        sequence.job.preemptions += 1
        self._waiting.appendleft(sequence)

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        job, start = sequence.job, sequence.shared
        shared = min(tokens // self._block, len(job.keys))
        private = -(-tokens // self._block) - shared
        if shared == start and private == sequence.private:
            return True
        if not (taken := self._cache.take(job.keys, start, shared, private - sequence.private)):
            return False
        sequence.shared, sequence.private = shared, private
        new, evicted = taken
        if self._feed and evicted:
            self._events.append(evicted)
        if self._feed and new < shared:
            parent = job.keys[new - 1] if new else None
            self._events.append(
                Stored(parent, job.keys[new:shared], job.content[new:shared], job.entry.scope)
            )
        return True

    def _end(self, run: _Run) -> None:
        if run is not self._run:
            return
        self._run, owner = None, self._owner
        now, first_ms, more = self._clock.now, self._end_ms(run, 1), run.passes - 1
        prefilled, finished = [], []
        for sequence, tokens in run.batch:
            job = sequence.job
            sequence.computed += tokens + more
            self.tokens += tokens + more
            if more:
                self._grow(sequence, sequence.computed)
            if sequence.computed - more < job.entry.prompt + job.made:
                continue
            if not sequence.prefilled:
                sequence.prefilled = True
                prefilled.append(job)
            if owner.role != "prefill":
                if job.made:
                    owner.gaps.add(first_ms - job.last_token_ms, 1)
                else:
                    job.first_token_ms = now
                job.made += run.passes
                job.last_token_ms = now
            if owner.role == "prefill" or job.made == job.entry.output:
                self._running.remove(sequence)
                finished.append(job)
        if more:
            owner.gaps.add((now - first_ms) / more, more * len(run.batch))
        if self._feed and self._events:
            self._feed.publish(self._events)
            self._events = []
        for job in prefilled:
            owner.prefilled(job)
        for job in finished:
            owner.finished(job)
        self._clock.after(0, self._start)
