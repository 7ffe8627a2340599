"""The bridge's model of one KV cache, which is one data-parallel rank of an engine."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import Accuracy, Role, State
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.plugin import Engine, Errs, Scope
from kvbus.plugin.ledger import MOST_HELD, BridgeLedger, SavedLedger
from kvbus.stream.codec import pack_digest
from kvbus.stream.messages import Description, Goodbye, Heartbeat, Update

log = logging.getLogger("kvbus")
plugin_log = logging.getLogger("kvbus.plugins")

# Takes the place of the events in a batch whose message could not be decoded.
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
    """What the workers of one engine have in common: its config, joined with what it says about itself."""

    instance: str  # the name of the running engine
    engine: Engine[Any]  # its plugin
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
    headers: dict[str, str] = field(default_factory=dict)  # HTTP headers that send a request to this rank


class BridgeWorker:
    """One worker's ledger, the plugin's translator that writes to it, and the stream messages about it.

    A `Sequencer` hands it batches in order. The `Publisher` collects its updates and heartbeats. Updates
    are numbered within an epoch, and a new epoch tells consumers to discard what they had of the worker.
    """

    def __init__(
        self,
        profile: Profile,
        identity: RankIdentity,
        canonical: CanonicalHash,
        new_epoch: Callable[[], int],
        clock: Callable[[], float],
    ) -> None:
        self.profile, self.identity = profile, identity
        self.state: State = "connecting"
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self._batches_at_last_tick, self._idle_since = -1, 0.0
        self.on_reset: Callable[[], None] = lambda: None
        self._canonical, self._new_epoch, self._clock = canonical, new_epoch, clock
        self._plugin_errors = Throttle()
        self.doubts: tuple[str, ...] = ()  # see `Feed.set_doubt`
        self.restart()

    def restart(self) -> None:
        """Start again with an empty ledger and a new translator."""
        self.ledger = BridgeLedger(self._canonical, self.profile.model)
        self.ledger.cap(self.profile.max_blocks)
        try:
            self.translator = self.profile.engine.translator(self.profile.options, self.ledger)
        except KvbusError:
            raise
        except Exception as error:  # its text could quote a salt from the options
            cause = f"the {self.profile.engine.name} plugin could not make a translator"
            raise KvbusError(f"{cause}: {type_and_place(error)}; report this to its author") from None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.epoch = self._new_epoch()
        # Consumers apply update 1 to an empty set. If the ledger already has entries, skip that number, so
        # that they see a gap and fetch a snapshot.
        self.sequence = int(self.ledger.native.count > 0)
        self.description: Description | None = None

    def apply(self, events: Any) -> None:
        """Give a batch to the translator. If it raises, the ledger may be half updated, so that is a loss."""
        self.counters["batches"] += 1
        if events is UNDECODABLE:
            self.lose_undecodable()
            return
        try:
            self.translator.apply(events)
        except Exception as error:
            self.log_plugin_error("apply a batch of events", error)
            self.counters["undecodable"] += 1
            self.lose(f"the {self.profile.engine.name} plugin's translator failed on a batch of events")

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Tell the translator the adapter and salt of a request that is on its way to an engine."""
        try:
            self.translator.learn(scope, adapter_id)
        except Exception as error:
            self.log_plugin_error("learn a request's adapter and salt", error)

    def notice(self, notices: Sequence[str]) -> None:
        """Tell the translator the `Dialect.notices` of a request that is on its way to this worker."""
        try:
            for notice in notices:
                self.translator.notice(notice)
        except Exception as error:
            self.log_plugin_error("take notice of a request", error)

    def log_plugin_error(self, action: str, error: Exception) -> None:
        """Log where the plugin raised an exception, at most once a minute for each place."""
        place = type_and_place(error)
        if self._plugin_errors.allows(place, self._clock()):
            plugin_log.warning(
                "%s: the %s plugin could not %s: %s; check `engine`, or report this to the plugin's author",
                self.identity.name,
                self.profile.engine.name,
                action,
                place,
            )

    def tick(self, now: float) -> None:
        if self._batches_at_last_tick != self.counters["batches"]:
            self._batches_at_last_tick, self._idle_since = self.counters["batches"], now
        self.counters["idle_ms"] = int(1000 * (now - self._idle_since))

    def lose_undecodable(self) -> None:
        """Count a message that could not be decoded. It may have held a removal, so it is a loss."""
        self.counters["undecodable"] += 1
        self.lose(f"a message could not be decoded as {self.profile.engine.name} events")

    def warn(self, problem: str) -> None:
        log.warning("%s: %s", self.identity.name, problem)

    def lose(self, reason: str) -> None:
        """Stop claiming every block. Before the first batch there is nothing to lose, so it is not counted."""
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
        """Take up the state in a checkpoint.

        Raises:
            ValueError: The ledger or the plugin cannot use that state. See `Feed.resume` for the text.
        """
        self.restart()
        try:
            self.ledger.restore(ledger, with_caveats=same_options)
            self.translator.restore(translator)
        except Exception as error:
            cause = f"holds a state that this kvbus or its plugin cannot use ({type_and_place(error)})"
            raise ValueError(cause) from None
        self.begin_epoch()

    def configure(self, profile: Profile) -> None:
        if profile.options != self.profile.options:
            self.translator.configure(profile.options)
        self.profile = profile

    def updates(self, most_entries: int) -> list[Update]:
        """What has changed since the last call, in updates of at most `most_entries` entries each."""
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
            # A consumer must stop matching before the first entry changes, and start only after the last.
            updates[-1 if self.state == "live" else 0].description = description
        return updates

    def heartbeat(self, timeout: float) -> Heartbeat:
        """Call `updates` first, so that the count and digest agree with the sequence number."""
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
            accuracy="estimate" if self.doubts else _ACCURACY[frozenset(caveats.values())],
            block_size=native.block_size,
            lookahead=native.lookahead,
            reserve=self.ledger.reserve,
            whole_prompts=self.ledger.loads_whole_prompts,
            reasons=(*self.doubts, *caveats),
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
