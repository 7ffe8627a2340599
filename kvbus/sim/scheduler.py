"""One rank's scheduler, modelled on vLLM's: continuous batching, chunked prefill and preemption."""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from kvbus.base.terms import EngineLoad
from kvbus.sim.cache import Keys, PrefixCache
from kvbus.sim.clock import Timer
from kvbus.sim.spec import EngineSpec, Timing


@dataclass(slots=True, eq=False, kw_only=True)
class EngineRequest:
    """What a scheduler needs to know of a request, and what it counts. Lengths are in tokens."""

    prompt: int
    output: int
    keys: Keys  # of its whole blocks; they cover its output too, if a later prompt may reuse that
    cached_tokens: int | None = None  # its cache hit, when a worker first scheduled it
    generated: int = 0
    preemptions: int = 0


RequestT = TypeVar("RequestT", bound=EngineRequest)
_Told = TypeVar("_Told", bound=EngineRequest, contravariant=True)


@dataclass(slots=True, eq=False)
class ScheduledSequence(Generic[RequestT]):
    """A request's progress on one worker."""

    request: RequestT
    received: bool = False  # its prompt's cache came from a prefill worker
    prefilled: bool = False
    computed: int = 0  # tokens in the cache
    shared: int = 0  # the blocks of its prompt that it uses
    private: int = 0  # its other blocks, which no request can share


class ProgressListener(Protocol[RequestT]):
    """Hears what each step has done for the requests, in the order of these methods."""

    def generated(self, requests: list[RequestT], passes: int, first_ms: float) -> None:
        """Each request has a new token from each pass. The first pass ended at `first_ms`, the last now."""

    def prefilled(self, request: RequestT) -> None: ...

    def finished(self, request: RequestT) -> None:
        """The request has left the batch. It keeps its blocks until `Scheduler.free` is called."""


class CacheListener(Protocol[_Told]):
    """Hears of each change to the cache."""

    def stored(self, request: _Told, start: int, stop: int) -> None:
        """The blocks of request.keys[start:stop] are new."""

    def evicted(self, keys: list[int]) -> None: ...

    def flush(self) -> None:
        """A step has ended, which is when an engine publishes its events."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Step(Generic[RequestT]):
    """One forward pass, or a stretch of passes that only decode, which are simulated together for speed."""

    start_ms: float
    batch: list[tuple[ScheduledSequence[RequestT], int]]
    prefill_ms: float
    decoding: int
    context: int
    passes: int = 1


class Scheduler(Generic[RequestT]):
    """One rank of an engine, with a cache of `blocks` blocks.

    Args:
        prefill_only: Whether a request ends with its prefill, as on a prefill worker.
        until_ms: When the clock will be stopped, if that is known.
    """

    longest_stretch = 1 << 30

    def __init__(
        self,
        clock: Timer,
        limits: EngineSpec,
        timing: Timing,
        *,
        blocks: int,
        progress: ProgressListener[RequestT],
        events: CacheListener[RequestT] | None,
        prefill_only: bool = False,
        until_ms: float = math.inf,
    ) -> None:
        self.tokens = 0
        """How many tokens it has computed."""
        self.stored_tokens = 0
        self.stopped = False
        self._clock = clock
        self._limits = limits
        self._timing = timing
        self._capacity = blocks
        self._progress = progress
        self._events = events
        self._prefill_only = prefill_only
        self._until_ms = until_ms
        self._block = limits.block_size
        self._cache = PrefixCache(blocks)
        self._waiting: deque[ScheduledSequence[RequestT]] = deque()
        self._running: list[ScheduledSequence[RequestT]] = []
        self._aborted: list[ScheduledSequence[RequestT]] = []
        self._step: _Step[RequestT] | None = None
        self._awake = False

    def add(self, sequence: ScheduledSequence[RequestT]) -> None:
        self._waiting.append(sequence)
        self._wake()
        if (
            step := self._step
        ) and step.passes > 1:  # cut the stretch short, after the pass that is under way
            passes = self._passes_to(step, self._clock.now)
            if passes < step.passes:
                step.passes = passes
                self._clock.at(self._end_ms(step, passes), self._end, step)

    def free(self, sequence: ScheduledSequence[RequestT]) -> None:
        """Free the sequence's blocks. A finished prefill keeps them until they have been transferred."""
        whole = max(sequence.computed // self._block - sequence.shared, 0)
        self._cache.release(sequence.request.keys, sequence.shared, sequence.private, whole)
        sequence.computed = sequence.shared = sequence.private = 0
        self._wake()

    def abort(self, sequence: ScheduledSequence[RequestT]) -> None:
        """Drop a sequence that has not finished, and free its blocks, when the step under way has ended."""
        self._aborted.append(sequence)
        self._wake()

    def load(self) -> EngineLoad:
        used = 1 - self._cache.room / self._capacity
        return EngineLoad(len(self._running), len(self._waiting), used, self._capacity * self._block)

    def stop(self) -> None:
        self.stopped = True
        self._step = None
        self._cache = PrefixCache(0)
        if self._events:
            self._events.close()

    def _wake(self) -> None:
        if not self._awake:  # start via the clock, so that requests which arrive together share a pass
            self._awake = True
            self._clock.after(0, self._start)

    def _start(self) -> None:
        if self.stopped:
            return
        while self._aborted:
            self._drop(self._aborted.pop())
        batch, preempted = self._schedule()
        if not batch:
            self._awake = False
            return
        prefill = attended = decoding = context = 0
        for sequence, tokens in batch:
            if sequence.computed + 1 == sequence.request.prompt + sequence.request.generated:
                decoding += 1
                context += sequence.computed + 1
            else:
                prefill += tokens
                attended += tokens * sequence.computed
        step = _Step(self._clock.now, batch, self._timing.prefill(prefill, attended), decoding, context)
        if not prefill and not preempted and all(sequence.prefilled for sequence, _ in batch):
            # Nothing changes until a request ends or arrives, or the cache may fill.
            step.passes = min(
                min(sequence.request.output - sequence.request.generated for sequence, _ in batch),
                1 + self._cache.room // len(batch) * self._block,
                self.longest_stretch,
            )
            if self._until_ms < math.inf and step.passes > 1:
                # A step's tokens count only when it ends, so end it before the simulation's time limit.
                step.passes = max(self._passes_to(step, self._until_ms) - 1, 1)
        self._step = step
        self._clock.at(self._end_ms(step, step.passes), self._end, step)

    def _drop(self, sequence: ScheduledSequence[RequestT]) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
        elif sequence in self._waiting:  # it is in neither if its last step has just finished it
            self._waiting.remove(sequence)
        self.free(sequence)

    def _end_ms(self, step: _Step[RequestT], passes: int) -> float:
        return step.start_ms + step.prefill_ms + self._timing.decode(step.decoding, step.context, passes)

    def _passes_to(self, step: _Step[RequestT], ms: float) -> int:
        """Return the first of the step's passes to end at or after `ms`, or one more than it has."""
        return bisect_left(range(step.passes + 1), ms, 1, key=lambda passes: self._end_ms(step, passes))

    def _schedule(self) -> tuple[list[tuple[ScheduledSequence[RequestT], int]], bool]:
        """Return the next pass's sequences with their tokens, and whether any sequence was preempted."""
        running, budget = self._running, self._limits.batch_tokens
        batch: list[tuple[ScheduledSequence[RequestT], int]] = []
        preempted = False
        while len(batch) < len(running) and budget:
            sequence = running[len(batch)]
            tokens = min(sequence.request.prompt + sequence.request.generated - sequence.computed, budget)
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

    def _admit(self, sequence: ScheduledSequence[RequestT], budget: int) -> int:
        """Start a waiting sequence, and return the tokens of its first chunk, or 0 if it does not fit."""
        request, block = sequence.request, self._block
        length = request.prompt + request.generated
        if -(-length // block) - self._cache.in_use(request.keys[: length // block]) > self._cache.room:
            return 0
        if sequence.received:
            sequence.computed = request.prompt - 1
        else:
            reusable = min((length - 1) // block, len(request.keys))
            sequence.computed = self._cache.held(request.keys, reusable) * block
            if request.cached_tokens is None:
                request.cached_tokens = sequence.computed
        tokens = min(length - sequence.computed, budget)
        self._grow(sequence, sequence.computed + tokens)
        return tokens

    def _preempt(self, sequence: ScheduledSequence[RequestT]) -> None:
        self.free(sequence)
        sequence.received = False
        sequence.request.preemptions += 1
        self._waiting.appendleft(sequence)

    def _grow(self, sequence: ScheduledSequence[RequestT], tokens: int) -> bool:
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
        if self._events and evicted:
            self._events.evicted(evicted)
        if self._events and new < shared:
            self._events.stored(request, new, shared)
        return True

    def _end(self, step: _Step[RequestT]) -> None:
        if step is not self._step:
            return
        self._step = None
        more = step.passes - 1
        generated, prefilled, finished = [], [], []
        for sequence, tokens in step.batch:
            request = sequence.request
            sequence.computed += tokens + more
            self.tokens += tokens + more
            if more:
                self._grow(sequence, sequence.computed)
            if sequence.computed - more < request.prompt + request.generated:
                continue
            if not sequence.prefilled:
                sequence.prefilled = True
                prefilled.append(request)
            if not self._prefill_only:
                request.generated += step.passes
                generated.append(request)
            if self._prefill_only or request.generated == request.output:
                self._running.remove(sequence)
                finished.append(request)
        if self._events:
            self._events.flush()
        self._progress.generated(generated, step.passes, self._end_ms(step, 1))
        for request in prefilled:
            self._progress.prefilled(request)
        for request in finished:
            self._progress.finished(request)
        self._clock.after(0, self._start)
