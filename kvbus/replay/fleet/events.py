"""Carries a worker's cache events through the real ledger into the real index.

A trace has no tokens, so each block travels as one token: its number.
"""

from random import Random
from typing import NamedTuple, TypeAlias

from kvbus.base.hashing import canonical_hash
from kvbus.base.terms import Tier
from kvbus.native import _native
from kvbus.plugin.ledger import BridgeLedger, Need, Scope
from kvbus.replay.fleet.clock import Clock
from kvbus.replay.fleet.job import Job
from kvbus.replay.spec import Spec

_MODEL = "replay"


class Stored(NamedTuple):
    parent: int | None
    keys: tuple[int, ...]
    content: tuple[int, ...]
    scope: Scope


Event: TypeAlias = Stored | list[int]  # or the keys removed


class Bus:
    """What the router knows."""

    def __init__(self, spec: Spec, clock: Clock) -> None:
        self.faults, self.clock = spec.faults, clock
        self.random = Random(f"loss {spec.seed}")
        self.canonical = canonical_hash()
        self.index = _native.Index(self.canonical.native)
        self.unread: dict[Feed, None] = {}
        self._block_size = spec.engine.block_size

    def scope(self, scope: Scope) -> Scope:
        return Scope() if self.faults.ignore_scopes else scope

    def hashes(self, job: Job) -> tuple[int, ...]:
        return job.content if self.faults.ignore_scopes else job.keys

    def match(self, job: Job) -> dict[str, int]:
        while self.unread:  # taking events in only when asked gives the same answers, in fewer steps
            self.unread.popitem()[0].read()
        reusable = job.content[: (job.entry.prompt - 1) // self._block_size]
        state = self.canonical.first_state(_MODEL, *self.scope(job.entry.scope))
        found = self.index.match(reusable, state, (), Tier.GPU)
        return {name: blocks * self._block_size for name, blocks in found.items()}


class Feed:
    """One life of one worker's events."""

    def __init__(self, bus: Bus, name: str) -> None:
        self._bus = bus
        self._ledger = BridgeLedger(bus.canonical, _MODEL)
        self._ledger.group(0, 1, Need.every_block())
        self._slot: int | None = bus.index.open(name, 0)
        bus.index.show(self._slot, 1, 0, 0)
        self._gap = False
        self._batches: list[tuple[list[Event], bool]] = []

    def publish(self, events: list[Event]) -> None:
        bus = self._bus
        if bus.faults.event_loss and bus.random.random() < bus.faults.event_loss:
            self._gap = True  # which only the next batch shows
            return
        gap, self._gap = self._gap, False
        if bus.faults.event_lag_ms:
            bus.clock.after(bus.faults.event_lag_ms, self._deliver, events, gap)
        else:
            self._deliver(events, gap)

    def close(self) -> None:
        if self._slot is not None:
            self._bus.index.close(self._slot)
            self._slot = None

    def read(self) -> None:
        batches, self._batches, ledger = self._batches, [], self._ledger
        if self._slot is None:
            return
        for events, gap in batches:
            if gap:
                ledger.lost("a batch was lost")
            for event in events:
                if isinstance(event, Stored):
                    scope = self._bus.scope(event.scope)
                    ledger.name(
                        event.keys, _native.Tokens(event.content), 1, parent=event.parent, scope=scope
                    )
                    ledger.hold(event.keys)
                else:
                    ledger.drop(event)
        self._bus.index.apply(self._slot, *ledger.native.flush())

    def _deliver(self, events: list[Event], gap: bool) -> None:
        self._batches.append((events, gap))
        self._bus.unread[self] = None
