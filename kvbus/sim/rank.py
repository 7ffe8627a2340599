"""One rank of a simulated server: a scheduler whose requests have real tokens, and whose events carry them."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from kvbus.base.terms import EngineLoad
from kvbus.plugin import BlocksEvicted, BlocksStored, CacheEvent, Scope
from kvbus.sim.cache import Keys
from kvbus.sim.clock import Timer
from kvbus.sim.scheduler import EngineRequest, ScheduledSequence, Scheduler
from kvbus.sim.spec import EngineSpec, Timing


@dataclass(slots=True, eq=False, kw_only=True)
class Generation(EngineRequest):
    """A request that a rank computes."""

    tokens: "array[int]"
    scope: Scope
    adapter_id: int | None
    is_cut_short: bool  # whether the request's own limit ends it, before the answer would have ended


def block_keys(tokens: "array[int]", block_size: int, scope: Scope) -> Keys:
    """Return a hash for each whole block, which covers the scope and all the tokens up to the block's end."""
    hasher = blake2b(msgspec.msgpack.encode(scope), digest_size=8)
    keys = []
    for stop in range(block_size, len(tokens) + 1, block_size):
        hasher.update(tokens[stop - block_size : stop])
        keys.append(int.from_bytes(hasher.digest()))
    return tuple(keys)


class Rank:
    """Computes requests, and hands the cache events of each step to `publish`."""

    def __init__(
        self, clock: Timer, spec: EngineSpec, timing: Timing, publish: Callable[[Sequence[CacheEvent]], None]
    ) -> None:
        events = _StepEvents(spec.block_size, publish)
        self._scheduler = Scheduler(clock, spec, timing, blocks=spec.blocks, progress=self, events=events)
        self._scheduler.longest_stretch = 1  # a client is waiting for each token
        self._sequences: dict[Generation, ScheduledSequence[Generation]] = {}
        self._on_token: dict[Generation, Callable[[], None]] = {}

    def __len__(self) -> int:
        """Return the number of its requests, running or waiting."""
        return len(self._sequences)

    def submit(self, request: Generation, on_token: Callable[[], None]) -> None:
        self._sequences[request] = ScheduledSequence(request)
        self._on_token[request] = on_token
        self._scheduler.add(self._sequences[request])

    def abort(self, request: Generation) -> None:
        """Stop computing the request and free its blocks, unless it has finished."""
        if sequence := self._forget(request):
            self._scheduler.abort(sequence)

    def load(self) -> EngineLoad:
        return self._scheduler.load()

    def generated(self, requests: list[Generation], passes: int, first_ms: float) -> None:
        for request in requests:
            if on_token := self._on_token.get(request):
                on_token()

    def prefilled(self, request: Generation) -> None:
        pass

    def finished(self, request: Generation) -> None:
        if sequence := self._forget(request):
            self._scheduler.free(sequence)

    def _forget(self, request: Generation) -> ScheduledSequence[Generation] | None:
        self._on_token.pop(request, None)
        return self._sequences.pop(request, None)


class _StepEvents:
    """Collects a scheduler's changes to its cache until the step ends."""

    def __init__(self, block_size: int, publish: Callable[[Sequence[CacheEvent]], None]) -> None:
        self._block_size = block_size
        self._publish = publish
        self._events: list[CacheEvent] = []

    def stored(self, request: Generation, start: int, stop: int) -> None:
        self._events.append(
            BlocksStored(
                hashes=request.keys[start:stop],
                parent=request.keys[start - 1] if start else None,
                tokens=request.tokens[start * self._block_size : stop * self._block_size].tolist(),
                scope=request.scope,
                adapter_id=request.adapter_id,
            )
        )

    def evicted(self, keys: list[int]) -> None:
        self._events.append(BlocksEvicted(keys))

    def flush(self) -> None:
        if events := self._events:
            self._events = []
            self._publish(events)

    def close(self) -> None:
        self._events = []
