"""Carries a worker's cache events through the real ledger into the real index.

A trace has no tokens, so each block travels as one token: its number.
"""

from itertools import count
from random import Random
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from kvbus.analytics.causes.history import BlockHistory
from kvbus.base.hashing import canonical_hash
from kvbus.base.terms import EngineLoad, Role, Tier
from kvbus.native import _native
from kvbus.plugin.ledger import BridgeLedger, Need, Scope
from kvbus.replay.fleet.request import SimulatedRequest
from kvbus.replay.spec import Spec
from kvbus.sim.clock import Clock
from kvbus.stream.messages import Description, Heartbeat, Update

MODEL = "replay"


class StoredEvent(NamedTuple):
    parent: int | None
    keys: tuple[int, ...]
    content: tuple[int, ...]
    scope: Scope


Event: TypeAlias = StoredEvent | list[int]  # a list has the keys of evicted blocks


class SimulatedIndex:
    """What the simulated router knows about the workers' caches: the real index, fed by their channels."""

    def __init__(self, spec: Spec, clock: Clock) -> None:
        self.faults, self.clock = spec.faults, clock
        self.random = Random(f"loss {spec.seed}")
        self.canonical = canonical_hash()
        self.native = _native.Index(self.canonical.native)
        self.unread: dict[EventChannel, None] = {}
        self.incomplete: set[str] = set()  # the workers that have lost events, as the router knows
        self.history = BlockHistory()
        self.epochs = count()
        self.description = Description(
            engine="simulated",
            model=MODEL,
            fingerprint=self.canonical.fingerprint,
            state="live",
            accuracy="at_most" if spec.faults.ignore_scopes else "exact",
            block_size=spec.engine.block_size,
        )
        self._block_size = spec.engine.block_size
        self._last_match: tuple[SimulatedRequest | None, dict[str, int]] = None, {}

    def scope(self, scope: Scope) -> Scope:
        """Return the adapter and salt as the router sees them."""
        return Scope() if self.faults.ignore_scopes else scope

    def hashes(self, request: SimulatedRequest) -> tuple[int, ...]:
        numbers = request.content if self.faults.ignore_scopes else request.keys
        return numbers[: request.entry.prompt // self._block_size]

    def match(self, request: SimulatedRequest) -> dict[str, int]:
        while self.unread:  # applying events only at a query gives the same answers in fewer steps
            self.unread.popitem()[0].read()
        reusable = request.content[: (request.entry.prompt - 1) // self._block_size]
        state = self.canonical.first_state(MODEL, *self.scope(request.entry.scope))
        found = self.native.match(reusable, state, (), Tier.GPU)
        self._last_match = request, {name: blocks * self._block_size for name, blocks in found.items()}
        return self._last_match[1]

    def last_match(self, request: SimulatedRequest) -> dict[str, int]:
        """The matches on which a router has just booked the request."""
        matched, matches = self._last_match
        return matches if matched is request else self.match(request)


class EventChannel:
    """Carries one worker's events to the index until the worker stops, with any simulated loss and lag."""

    def __init__(self, index: SimulatedIndex, name: str, blocks: int, role: Role) -> None:
        self._index, self._name = index, name
        self._epoch = next(index.epochs)
        self._description = replace(index.description, role=role)
        self._load = EngineLoad(capacity_tokens=blocks * index.description.block_size)
        self._losses = 0
        self._send_heartbeat()
        self._ledger = BridgeLedger(index.canonical, MODEL)
        self._ledger.group(0, 1, Need.every_block())
        self._slot: int | None = index.native.open(name, 0)
        index.native.show(self._slot, 1, 0, 0)
        self._gap = False
        self._unpublished: list[Event] = []
        self._batches: list[tuple[list[Event], bool]] = []

    def stored(self, request: SimulatedRequest, start: int, stop: int) -> None:
        parent = request.keys[start - 1] if start else None
        self._unpublished.append(
            StoredEvent(parent, request.keys[start:stop], request.content[start:stop], request.entry.scope)
        )

    def evicted(self, keys: list[int]) -> None:
        self._unpublished.append(keys)

    def flush(self) -> None:
        if not (events := self._unpublished):
            return
        self._unpublished = []
        index = self._index
        if index.faults.event_loss and index.random.random() < index.faults.event_loss:
            self._gap = True  # as in a real bridge, the gap is noticed only when the next batch arrives
            return
        gap, self._gap = self._gap, False
        if index.faults.event_lag_ms:
            index.clock.after(index.faults.event_lag_ms, self._deliver, events, gap)
        else:
            self._deliver(events, gap)

    def close(self) -> None:
        if self._slot is not None:
            self.read()
            self._index.history.forget(self._name)
            self._index.native.close(self._slot)
            self._index.incomplete.discard(self._name)
            self._slot = None

    def read(self) -> None:
        batches, self._batches, ledger = self._batches, [], self._ledger
        if self._slot is None:
            return
        for events, gap in batches:
            if gap:
                self._lose_events()
            for event in events:
                if isinstance(event, StoredEvent):
                    scope = self._index.scope(event.scope)
                    ledger.name(
                        event.keys, _native.Tokens(event.content), 1, parent=event.parent, scope=scope
                    )
                    ledger.hold(event.keys)
                else:
                    ledger.drop(event)
        self._publish()

    def _lose_events(self) -> None:
        """The heartbeats set the entries that this removes apart from those that were evicted."""
        self._publish()
        self._send_heartbeat()
        self._ledger.lost("a batch was lost")
        self._index.incomplete.add(self._name)
        self._losses += 1
        if self._description.accuracy == "exact":
            self._description = replace(self._description, accuracy="at_least")
        self._publish()
        self._send_heartbeat()

    def _publish(self) -> None:
        assert self._slot is not None
        hashes, marks = self._ledger.native.flush()
        self._index.native.apply(self._slot, hashes, marks)
        self._index.history.take(Update(self._name, self._epoch, 0, hashes, marks))

    def _send_heartbeat(self) -> None:
        beat = Heartbeat(
            worker=self._name,
            epoch=self._epoch,
            sequence=0,
            count=0,
            digest=b"",
            description=self._description,
            timeout=1.0,
            counters={"losses": self._losses},
            load=self._load,
        )
        self._index.history.take(beat)

    def _deliver(self, events: list[Event], gap: bool) -> None:
        self._batches.append((events, gap))
        self._index.unread[self] = None
