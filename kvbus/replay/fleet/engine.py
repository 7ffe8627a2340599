"""One rank's scheduler, modelled on vLLM's: continuous batching, chunked prefill and preemption."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Protocol

from kvbus.base.terms import EngineLoad
from kvbus.replay.fleet.cache import PrefixCache
from kvbus.replay.fleet.clock import Clock
from kvbus.replay.fleet.events import Event, EventChannel, StoredEvent
from kvbus.replay.fleet.request import SimulatedRequest
from kvbus.replay.spec import Spec


@dataclass(slots=True, eq=False)
class ScheduledSequence:
    """A request's progress on one worker."""

    request: SimulatedRequest
    received: bool = False  # its prompt's cache came from a prefill worker
    prefilled: bool = False
    computed: int = 0  # tokens in the cache
    shared: int = 0  # the blocks of its prompt that it uses
    private: int = 0  # its other blocks, which no request can share


@dataclass
class TokenIntervals:
    """A histogram of the times between output tokens, to a hundredth of a millisecond."""

    counts: Counter[int] = field(default_factory=Counter)
    total_ms: float = 0.0
    tokens: int = 0

    def add(self, ms: float, times: int) -> None:
        self.counts[round(ms * 100)] += times
        self.total_ms += ms * times
        self.tokens += times


class WorkerPool(Protocol):
    """What a worker needs from the pool that it is in."""

    spec: Spec
    clock: Clock
    token_intervals: TokenIntervals

    @property
    def role(self) -> str: ...
    def prefilled(self, request: SimulatedRequest) -> None: ...
    def finished(self, request: SimulatedRequest) -> None: ...


@dataclass(slots=True)
class _Step:
    """One forward pass, or a stretch of passes that only decode, which are simulated together for speed."""

    start_ms: float
    batch: list[tuple[ScheduledSequence, int]]
    prefill_ms: float
    decoding: int
    context: int
    passes: int = 1


class SimulatedWorker:
    """One rank of an engine, with a cache of `blocks` blocks, whose events go to `channel`."""

    longest_stretch = 1 << 30

    def __init__(self, owner: WorkerPool, blocks: int, channel: EventChannel | None) -> None:
        self.tokens = 0
        """How many tokens it has computed."""
        self.stored_tokens = 0
        self._capacity = blocks
        self._owner, self._clock, self._channel = owner, owner.clock, channel
        self._limits, self._timing = owner.spec.engine, owner.spec.timing
        self._block = self._limits.block_size
        self._cache = PrefixCache(blocks)
        self._waiting: deque[ScheduledSequence] = deque()
        self._running: list[ScheduledSequence] = []
        self._events: list[Event] = []
        self._step: _Step | None = None
        self._awake = False
        self.stopped = False

    def add(self, sequence: ScheduledSequence) -> None:
        self._waiting.append(sequence)
        self._wake()
        if (
            step := self._step
        ) and step.passes > 1:  # cut the stretch short, after the pass that is under way
            passes = self._passes_to(step, self._clock.now)
            if passes < step.passes:
                step.passes = passes
                self._clock.at(self._end_ms(step, passes), self._end, step)

    def free(self, sequence: ScheduledSequence) -> None:
        """Free the sequence's blocks. A finished prefill keeps them until they have been transferred."""
        whole = max(sequence.computed // self._block - sequence.shared, 0)
        self._cache.release(sequence.request.keys, sequence.shared, sequence.private, whole)
        sequence.computed = sequence.shared = sequence.private = 0
        self._wake()

    def load(self) -> EngineLoad:
        used = 1 - self._cache.room / self._capacity
        return EngineLoad(len(self._running), len(self._waiting), used, self._capacity * self._block)

    def stop(self) -> None:
        self.stopped, self._step, self._cache = True, None, PrefixCache(0)
        if self._channel:
            self._channel.close()

    def _wake(self) -> None:
        if not self._awake:  # start via the clock, so that requests which arrive together share a pass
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
            if sequence.computed + 1 == sequence.request.entry.prompt + sequence.request.generated:
                decoding += 1
                context += sequence.computed + 1
            else:
                prefill += tokens
                attended += tokens * sequence.computed
        step = _Step(self._clock.now, batch, self._timing.prefill(prefill, attended), decoding, context)
        if not prefill and not preempted and all(sequence.prefilled for sequence, _ in batch):
            # Nothing changes until a request ends or arrives, or the cache may fill.
            step.passes = min(
                min(sequence.request.entry.output - sequence.request.generated for sequence, _ in batch),
                1 + self._cache.room // len(batch) * self._block,
                self.longest_stretch,
            )
            if (limit_s := self._owner.spec.traffic.duration_s) and step.passes > 1:
                # A step's tokens count only when it ends, so end it before the simulation's time limit.
                step.passes = max(self._passes_to(step, limit_s * 1000) - 1, 1)
        self._step = step
        self._clock.at(self._end_ms(step, step.passes), self._end, step)

    def _end_ms(self, step: _Step, passes: int) -> float:
        return step.start_ms + step.prefill_ms + self._timing.decode(step.decoding, step.context, passes)

    def _passes_to(self, step: _Step, ms: float) -> int:
        """Return the first of the step's passes to end at or after `ms`, or one more than it has."""
        return bisect_left(range(step.passes + 1), ms, 1, key=lambda passes: self._end_ms(step, passes))

    def _schedule(self) -> tuple[list[tuple[ScheduledSequence, int]], bool]:
        """Return the next pass's sequences with their tokens, and whether any sequence was preempted."""
        running, budget = self._running, self._limits.batch_tokens
        batch: list[tuple[ScheduledSequence, int]] = []
        preempted = False
        while len(batch) < len(running) and budget:
            sequence = running[len(batch)]
            tokens = min(
                sequence.request.entry.prompt + sequence.request.generated - sequence.computed, budget
            )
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

    def _admit(self, sequence: ScheduledSequence, budget: int) -> int:
        """Start a waiting sequence, and return the tokens of its first chunk, or 0 if it does not fit."""
        request, block = sequence.request, self._block
        length = request.entry.prompt + request.generated
        if -(-length // block) - self._cache.in_use(request.keys[: length // block]) > self._cache.room:
            return 0
        if sequence.received:
            sequence.computed = request.entry.prompt - 1
        else:
            reusable = min((length - 1) // block, len(request.keys))
            sequence.computed = self._cache.held(request.keys, reusable) * block
            if request.cached_tokens is None:
                request.cached_tokens = sequence.computed
        tokens = min(length - sequence.computed, budget)
        self._grow(sequence, sequence.computed + tokens)
        return tokens

    def _preempt(self, sequence: ScheduledSequence) -> None:
        self.free(sequence)
        sequence.received = False
        sequence.request.preemptions += 1
        self._waiting.appendleft(sequence)

    def _grow(self, sequence: ScheduledSequence, tokens: int) -> bool:
        """Give the sequence the blocks for this many tokens, and return whether there was room."""
        request, start = sequence.request, sequence.shared
        shared = min(tokens // self._block, len(request.keys))
        private = -(-tokens // self._block) - shared
        if shared == start and private == sequence.private:
            return True
        if not (taken := self._cache.take(request.keys, start, shared, private - sequence.private)):
            return False
        sequence.shared, sequence.private = shared, private
        new, evicted = taken
        self.stored_tokens += (shared - new) * self._block
        if self._channel and evicted:
            self._events.append(evicted)
        if self._channel and new < shared:
            parent = request.keys[new - 1] if new else None
            self._events.append(
                StoredEvent(
                    parent, request.keys[new:shared], request.content[new:shared], request.entry.scope
                )
            )
        return True

    def _end(self, step: _Step) -> None:
        if step is not self._step:
            return
        self._step, owner = None, self._owner
        now, first_ms, more = self._clock.now, self._end_ms(step, 1), step.passes - 1
        prefilled, finished = [], []
        for sequence, tokens in step.batch:
            request = sequence.request
            sequence.computed += tokens + more
            self.tokens += tokens + more
            if more:
                self._grow(sequence, sequence.computed)
            if sequence.computed - more < request.entry.prompt + request.generated:
                continue
            if not sequence.prefilled:
                sequence.prefilled = True
                prefilled.append(request)
            if owner.role != "prefill":
                if request.generated:
                    owner.token_intervals.add(first_ms - request.last_token_ms, 1)
                else:
                    request.first_token_ms = now
                request.generated += step.passes
                request.last_token_ms = now
            if owner.role == "prefill" or request.generated == request.entry.output:
                self._running.remove(sequence)
                finished.append(request)
        if more:
            owner.token_intervals.add((now - first_ms) / more, more * len(step.batch))
        if self._channel and self._events:
            self._channel.publish(self._events)
            self._events = []
        for request in prefilled:
            owner.prefilled(request)
        for request in finished:
            owner.finished(request)
        self._clock.after(0, self._start)
