"""One KV cache: its ledger and translator, and its side of the stream."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import Accuracy, Role, State
from kvbus.plugin import Engine, Errs
from kvbus.plugin.ledger import MOST_HELD, BridgeLedger, SavedLedger
from kvbus.stream.codec import pack_digest
from kvbus.stream.messages import Description, Goodbye, Heartbeat, Update

log = logging.getLogger("kvbus")

# What stands for the events of a message that could not be decoded.
UNDECODABLE = object()

_COUNTERS = ("batches", "gaps", "losses", "undecodable", "resets", "idle_ms", "lag_ms")
_ACCURACY: dict[frozenset[Errs], Accuracy] = {
    frozenset(): "exact",
    frozenset({"low"}): "at_least",
    frozenset({"high"}): "at_most",
    frozenset({"low", "high"}): "estimate",
}


@dataclass(frozen=True)
class Profile:
    """What the workers of one engine have in common."""

    instance: str
    engine: Engine[Any]
    options: msgspec.Struct
    model: str
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    url: str | None = None
    role: Role = "aggregated"
    instance_id: int | None = None
    max_blocks: int = MOST_HELD

    def describe(self, **of_worker: Any) -> Description:
        """A description for the stream. `of_worker` has the fields that differ between the engine's workers."""
        return Description(
            engine=self.engine.name,
            model=self.model,
            aliases=self.aliases,
            adapters=self.adapters,
            instance=self.instance,
            instance_id=self.instance_id,
            url=self.url,
            role=self.role,
            **of_worker,
        )


@dataclass(frozen=True)
class RankIdentity:
    """Which of its engine's caches a worker is."""

    name: str
    rank: int = 0
    headers: dict[str, str] = field(default_factory=dict)


class BridgeWorker:
    def __init__(
        self, profile: Profile, identity: RankIdentity, canonical: CanonicalHash, new_epoch: Callable[[], int]
    ) -> None:
        self.profile, self.identity = profile, identity
        self.state: State = "connecting"
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self._active = (-1, 0.0)  # the count of batches at the last tick that saw it change, and when
        self.on_reset: Callable[[], None] = lambda: None
        self._canonical, self._new_epoch = canonical, new_epoch
        self.restart()

    def restart(self) -> None:
        self.ledger = BridgeLedger(self._canonical, self.profile.model)
        self.ledger.cap(self.profile.max_blocks)
        self.translator = self.profile.engine.translator(self.profile.options, self.ledger)
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.epoch = self._new_epoch()
        # Update 1 follows an empty set. With entries already out, skipping it makes consumers load them.
        self.sequence = int(self.ledger.native.count > 0)
        self.description: Description | None = None

    def apply(self, events: Any) -> None:
        self.counters["batches"] += 1
        if events is UNDECODABLE:
            self.garbled()
            return
        try:
            self.translator.apply(events)
        except Exception as error:
            # Its text might quote a token or a salt.
            log.debug("%s: %s in the translator", self.identity.name, type(error).__name__)
            self.garbled()

    def tick(self, now: float) -> None:
        if self._active[0] != self.counters["batches"]:
            self._active = (self.counters["batches"], now)
        self.counters["idle_ms"] = int(1000 * (now - self._active[1]))

    def garbled(self) -> None:
        self.counters["undecodable"] += 1
        self.lose(f"a message could not be decoded as {self.profile.engine.name} events")

    def warn(self, problem: str) -> None:
        log.warning("%s: %s", self.identity.name, problem)

    def lose(self, reason: str) -> None:
        self.counters["losses"] += self.counters["batches"] > 0
        self.ledger.lost(reason)

    def reset(self, adapter: str | None) -> None:
        """An operator says that the cache is empty, or has nothing of this adapter."""
        log.info(
            "%s: reset by an operator%s",
            self.identity.name,
            f", of the adapter {adapter!r}" if adapter else "",
        )
        self.counters["resets"] += 1
        if adapter:
            self.ledger.clear_adapter(adapter)
        else:
            self.ledger.clear()
        self.on_reset()

    def restore(self, ledger: SavedLedger, translator: Any, *, same_options: bool) -> None:
        """Raises ValueError if they cannot be used."""
        self.restart()
        try:
            self.ledger.restore(ledger, with_caveats=same_options)
            self.translator.restore(translator)
        except Exception:
            raise ValueError("holds a state that this kvbus or its plugin cannot use") from None
        self.begin_epoch()

    def configure(self, profile: Profile) -> None:
        if profile.options != self.profile.options:
            self.translator.configure(profile.options)
        self.profile = profile

    def updates(self, most_entries: int) -> list[Update]:
        """What has changed since the last call."""
        hashes, marks = self.ledger.native.flush()
        description = self._describe()
        changed = description != self.description
        if changed:
            self._log_change(description)
            self.description = description
        updates = []
        for start in range(0, len(marks) or changed, most_entries):
            self.sequence += 1
            stop = start + most_entries
            page = hashes[8 * start : 8 * stop], marks[start:stop]
            updates.append(Update(self.identity.name, self.epoch, self.sequence, *page))
        if changed:
            # Hide before the entries change, and show only once they all have.
            updates[-1 if self.state == "live" else 0].description = description
        return updates

    def heartbeat(self, timeout: float) -> Heartbeat:
        """As of the last `updates`."""
        native = self.ledger.native
        return Heartbeat(
            *(self.identity.name, self.epoch, self.sequence),
            count=native.count,
            digest=pack_digest(native.digest),
            description=self.description or self._describe(),
            timeout=timeout,
            counters=self.counters | self.ledger.counters(),
        )

    def goodbye(self) -> Goodbye:
        return Goodbye(self.identity.name, self.epoch, self.sequence)

    def _describe(self) -> Description:
        native, caveats = self.ledger.native, self.ledger.caveats()
        return self.profile.describe(
            fingerprint=self._canonical.fingerprint,
            state=self.state,
            accuracy=_ACCURACY[frozenset(caveats.values())],
            block_size=native.block_size,
            lookahead=native.lookahead,
            reserve=self.ledger.reserve,
            reasons=tuple(caveats),
            rank=self.identity.rank,
            headers=self.identity.headers,
        )

    def _log_change(self, new: Description) -> None:
        old = self.description
        if old and (old.state, old.reasons) == (new.state, new.reasons):
            return
        if new.state != "live":
            log.info("%s: %s", self.identity.name, new.state)
        else:
            why = f" ({'; '.join(new.reasons)})" if new.reasons else ""
            log.info("%s: live, %s%s", self.identity.name, new.accuracy, why)
