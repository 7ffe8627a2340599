"""The bridge's model of one KV cache, which is one data-parallel rank of an engine."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import LIVE, Accuracy, EngineLoad, Role, State
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.events.ledger_queue import LedgerQueue, Threads
from kvbus.plugin import Engine, Errs, Scope
from kvbus.plugin.ledger import MOST_HELD, BridgeLedger, SavedLedger
from kvbus.stream.codec import pack_digest
from kvbus.stream.messages import Description, Goodbye, Heartbeat, Update

log = logging.getLogger("kvbus")
plugin_log = logging.getLogger("kvbus.plugins")

# Takes the place of the events in a batch whose message could not be decoded.
UNDECODABLE = object()

SAVED_BLOCK_BYTES = 33  # the least that a block takes in a checkpoint

_COUNTERS = ("batches", "gaps", "losses", "undecodable", "resets", "stored_tokens", "idle_ms", "lag_ms")
_OLDEST_LOAD = 10.0  # seconds
# An entry gets one of these when it is removed or is left on a slower tier. schemas/README.md explains marks.
_EVICTION_MARKS = bytes(mark for mark in range(256) if mark & 7 in (0, 2, 3, 4))
_MOST_CHANGES = (
    2_000_000  # entries; beyond that, a new epoch and a snapshot cost the bridge less than updates
)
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
    drained: bool = False  # by fleet discovery. Unlike an operator's drain, it is not saved in a checkpoint

    def describe(self, *, drained: bool = False, **of_worker: Any) -> Description:
        """A description for the stream. `of_worker` has the fields that differ between the engine's workers."""
        hand_off = self.engine.dialect.hand_off if self.role == "prefill" else None
        return Description(
            engine=self.engine.name,
            model=self.model,
            aliases=self.aliases,
            adapters=self.adapters,
            instance=self.instance,
            instance_id=self.instance_id,
            url=self.url,
            role=self.role,
            drained=drained or self.drained,
            hand_off=dict(hand_off.settings(self.options)) if hand_off else {},
            **of_worker,
        )


@dataclass(frozen=True)
class RankIdentity:
    """Which of its engine's caches a worker is."""

    name: str
    rank: int = 0
    headers: dict[str, str] = field(default_factory=dict)  # HTTP headers that send a request to this rank


class ResetOutcome(NamedTuple):
    """What to tell the operator who sent a reset or a drain. Each text is empty, or has the form "cause; remedy"."""

    error: str = ""
    warning: str = ""


ResetConfirmation: TypeAlias = Callable[[ResetOutcome], None]
RestoreCallback: TypeAlias = Callable[[Exception | None], None]


def raise_if_any(error: Exception | None) -> None:
    if error:
        raise error


class SavedWorker(NamedTuple):
    ledger: SavedLedger
    translator: msgspec.Raw


class BridgeWorker:
    """One worker's ledger, the plugin's translator that writes to it, and the stream messages about it.

    A `Sequencer` hands it batches in order. The `Publisher` collects its updates and heartbeats. Updates
    are numbered within an epoch, and a new epoch tells consumers to discard what they had of the worker.

    A large ledger is sometimes in another thread, so use `ledger` and `translator` only in a step of `queue`.
    """

    def __init__(
        self,
        profile: Profile,
        identity: RankIdentity,
        canonical: CanonicalHash,
        *,
        new_epoch: Callable[[], int],
        clock: Callable[[], float],
        threads: Threads | None,
        on_change: Callable[["BridgeWorker"], None],
    ) -> None:
        self.profile, self.identity = profile, identity
        self.state: State = "connecting"
        self.lag = 0.0  # seconds by which the ledger is known to be behind the engine
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self._batches_at_last_tick, self._idle_since = -1, 0.0
        self.on_reset: Callable[[str | None, ResetConfirmation], None] = lambda _adapter, _confirm: None
        self.on_drain: Callable[[bool, ResetConfirmation], None] = lambda _drained, _confirm: None
        self.drained = self._is_asleep = False
        self._load: EngineLoad | None = None
        self._load_at, self._earlier_clears = 0.0, 0
        self._canonical, self._new_epoch, self._clock = canonical, new_epoch, clock
        self._plugin_errors = Throttle()
        self.doubts: tuple[str, ...] = ()  # see `Feed.set_doubt`
        self._on_change = on_change
        self.queue = LedgerQueue(threads, clock, self._on_idle)
        self._is_hidden = False  # until the queue is empty, as its steps may remove what is published
        self._new_ledger()
        self._described_from: object = None
        self._described, self._ledger_counters = self._describe(), self._count()

    def restart(self, *, is_clear: bool = True) -> None:
        """Start again with an empty ledger and a new translator. `is_clear` says that the cache is empty too."""

        def step() -> None:
            old = self.ledger
            self._earlier_clears += old.clears + is_clear
            self._new_ledger()
            self._free(old)

        self._run_hidden(step)

    def close(self) -> None:
        self.queue.run(lambda: self._free(self.ledger))

    def begin_epoch(self) -> None:
        self.epoch = self._new_epoch()
        native = self.ledger.native
        self._published = native.count, native.digest
        self._unsent: list[tuple[bytes, bytes]] = []  # the results of flushes in another thread
        # Consumers apply update 1 to an empty set. If the ledger already has entries, skip that number, so
        # that they see a gap and fetch a snapshot.
        self.sequence = int(native.count > 0)
        self.description: Description | None = None

    def set_state(self, state: State) -> None:
        self.state = state
        self._is_hidden |= self.queue.waiting and state != LIVE

    def set_load(self, load: EngineLoad | None, at: float) -> None:
        """Take the engine's report, which the bridge asked for at this time."""
        self._load, self._load_at = load, at
        if self._is_asleep != bool(load and load.asleep):
            self._is_asleep = not self._is_asleep
            log.info("%s: the engine %s", self.identity.name, "is asleep" if self._is_asleep else "has woken")
            if self._is_asleep:  # it announces an emptied cache only once it runs again
                self._run_hidden(self._fall_asleep)
            self._on_change(self)

    def _fall_asleep(self) -> None:
        self._earlier_clears += 1
        self.ledger.lost("the engine was put to sleep, which as a rule empties its cache")
        self._flush_if_long()

    def apply(self, events: Any, has_waited: bool = False) -> None:
        """Give a batch to the translator. If it raises, the ledger may be half updated, so that is a loss."""
        if self.queue.waiting and not has_waited:
            self.queue.run(partial(self.apply, events, True))
            return
        self.counters["batches"] += 1
        if events is UNDECODABLE:
            self._lose_undecodable()
            return
        try:
            self.translator.apply(events)
        except Exception as error:
            self.log_plugin_error("apply a batch of events", error)
            self.counters["undecodable"] += 1
            self._lose(f"the {self.profile.engine.name} plugin's translator failed on a batch of events")
        else:
            if self.ledger.native.flush_cost >= self.queue.long_from:
                self._flush_if_long()

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Tell the translator the adapter and salt of a request that is on its way to an engine."""

        def step() -> None:
            try:
                self.translator.learn(scope, adapter_id)
            except Exception as error:
                self.log_plugin_error("learn a request's adapter and salt", error)

        self.queue.run(step)

    def notice(self, notices: Sequence[str]) -> None:
        """Tell the translator the `Dialect.notices` of a request that is on its way to this worker."""

        def step() -> None:
            try:
                for notice in notices:
                    self.translator.notice(notice)
            except Exception as error:
                self.log_plugin_error("take notice of a request", error)

        self.queue.run(step)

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
        self._run_hidden(self._lose_undecodable)

    def warn(self, problem: str) -> None:
        log.warning("%s: %s", self.identity.name, problem)

    def lose(self, reason: str) -> None:
        """Stop claiming every block."""
        self._run_hidden(lambda: self._lose(reason))

    def clear(self, adapter: str | None) -> None:
        """The cache is empty, or has nothing of this adapter."""

        def step() -> None:
            ledger = self.ledger
            if adapter:
                names = ledger.native.names
                self.queue.visit(
                    names, lambda: ledger.clear_adapter(adapter), lambda _: self._flush_if_long()
                )
            else:
                ledger.clear()
                self._flush_if_long()

        self._run_hidden(step)

    def save(self, then: Callable[[SavedWorker | None], None]) -> None:
        """Pass on the state for a checkpoint as of this call, or None if it cannot be had."""

        def step() -> None:
            ledger = self.ledger
            try:
                translator = msgspec.Raw(msgspec.msgpack.encode(self.translator.save()))
            except Exception as error:  # one engine's plugin must not stop the bridge
                self.log_plugin_error("save its state for a checkpoint", error)
                then(None)
                return

            def work() -> SavedWorker | None:
                try:
                    return SavedWorker(ledger.save(), translator)
                except MemoryError:
                    return None

            self.queue.visit(ledger.native.names, work, then)

        self.queue.run(step)

    def restore(
        self,
        ledger: SavedLedger,
        translator: Any,
        *,
        same_options: bool,
        then: RestoreCallback = raise_if_any,
    ) -> None:
        """Take up the state in a checkpoint. `Feed.resume` explains `then`."""

        def load() -> Exception | None:
            try:
                self.ledger.restore(ledger, with_caveats=same_options)
            except Exception as error:
                return error
            return None

        def finish(failure: Exception | None) -> None:
            try:
                raise_if_any(failure)
                self.translator.restore(translator)
            except Exception as error:
                place = type_and_place(error)
                self._new_ledger()  # one that is partly loaded must not be used at all
                then(ValueError(f"holds a state that this kvbus or its plugin cannot use ({place})"))
                return
            self.begin_epoch()
            self._flush_if_long()
            then(None)

        self.restart(is_clear=False)  # a clear would make routers forget the conversations that are here
        self._run_hidden(lambda: self.queue.visit(len(ledger.native) // SAVED_BLOCK_BYTES, load, finish))

    def configure(self, profile: Profile) -> None:
        if profile.options != self.profile.options:
            self.queue.run(lambda: self.translator.configure(profile.options))
        self.profile = profile

    def updates(self, most_entries: int) -> list[Update]:
        """What has changed since the last call, in updates of at most `most_entries` entries each."""
        if not self.queue.busy:
            self._flush_if_long()
        hashes = marks = b""
        if not self.queue.busy:
            native = self.ledger.native
            hashes, marks = native.flush()
            if self._unsent:
                hashes, marks = map(b"".join, zip(*self._unsent, (hashes, marks), strict=True))
                self._unsent = []
            self._published = native.count, native.digest
            self.counters["stored_tokens"] += len(marks.translate(None, _EVICTION_MARKS)) * native.block_size
        description = self._describe()
        changed = description is not self.description and description != self.description
        if changed:
            self._log_change(description)
            self.description = description
        updates, name, now = [], self.identity.name, self._clock()
        for start in range(0, len(marks) or changed, most_entries):
            self.sequence += 1
            stop = start + most_entries
            page = hashes[8 * start : 8 * stop], marks[start:stop]
            updates.append(Update(name, self.epoch, self.sequence, *page, sent=now, lag=self.lag))
        if changed:
            # A consumer must stop matching before the first entry changes, and start only after the last.
            updates[-1 if description.state == LIVE else 0].description = description
        return updates

    def heartbeat(self, timeout: float) -> Heartbeat:
        """As of the last call to `updates`, so call that first."""
        if not self.queue.busy:
            self._ledger_counters = self._count()
        count, digest = self._published
        return Heartbeat(
            *(self.identity.name, self.epoch, self.sequence),
            count=count,
            digest=pack_digest(digest),
            description=self.description or self._describe(),
            timeout=timeout,
            counters=self.counters | self._ledger_counters,
            sent=self._clock(),
            lag=self.lag,
            load=self._load if self._clock() - self._load_at < _OLDEST_LOAD else None,
            load_at=self._load_at,
        )

    def goodbye(self) -> Goodbye:
        return Goodbye(self.identity.name, self.epoch, self.sequence)

    def _new_ledger(self) -> None:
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

    def _free(self, ledger: BridgeLedger) -> None:
        """Give back the memory of a ledger that is no longer used. The flush after a clear does that."""
        if self.queue.is_long(names := ledger.native.names):
            ledger.native.clear()
            self.queue.visit(names, ledger.native.flush, lambda _: None)

    def _run_hidden(self, step: Callable[[], None]) -> None:
        """Run a step that removes blocks. If it is not done at once, the worker must not match meanwhile."""
        self.queue.run(step)
        self._is_hidden |= self.queue.waiting

    def _on_idle(self) -> None:
        self._is_hidden = False
        self._on_change(self)

    def _lose_undecodable(self) -> None:
        self.counters["undecodable"] += 1
        self._lose(f"a message could not be decoded as {self.profile.engine.name} events")

    def _lose(self, reason: str) -> None:
        self.counters["losses"] += self.counters["batches"] > 0  # before that, there was nothing to lose
        self.ledger.lost(reason)
        self._flush_if_long()

    def _flush_if_long(self) -> None:
        native = self.ledger.native
        if (cost := native.flush_cost) >= self.queue.long_from:
            self._is_hidden |= native.voided or self.state != LIVE
            self.queue.visit(cost, native.flush, self._keep_changes)
            self._on_change(self)

    def _keep_changes(self, changes: tuple[bytes, bytes]) -> None:
        if len(changes[1]) > _MOST_CHANGES:
            self._is_hidden = True
            self.begin_epoch()
        else:
            self._unsent.append(changes)

    def _count(self) -> dict[str, int]:
        return self.ledger.counters() | {
            "batches": self.counters["batches"],
            "clears": self._earlier_clears + self.ledger.clears,
        }

    def _describe(self) -> Description:
        state = "syncing" if self._is_hidden and self.state == LIVE else self.state
        if self.queue.busy:
            accuracy = "estimate" if self.doubts else self._described.accuracy
            drained = self.drained or self.profile.drained
            return replace(
                self._described, state=state, accuracy=accuracy, drained=drained, asleep=self._is_asleep
            )
        ledger = self.ledger
        native, caveats = ledger.native, ledger.caveats()
        # This runs at every flush, and nearly always nothing has changed.
        sizes = native.block_size, native.lookahead, ledger.reserve, ledger.loads_whole_prompts
        inputs = (
            state,
            caveats,
            sizes,
            self.doubts,
            self.profile,
            self.identity,
            self.drained,
            self._is_asleep,
        )
        if inputs == self._described_from:
            return self._described
        self._described_from = inputs
        self._described = self.profile.describe(
            fingerprint=self._canonical.fingerprint,
            state=state,
            accuracy="estimate" if self.doubts else _ACCURACY[frozenset(caveats.values())],
            block_size=native.block_size,
            lookahead=native.lookahead,
            reserve=self.ledger.reserve,
            whole_prompts=self.ledger.loads_whole_prompts,
            reasons=(*self.doubts, *caveats),
            rank=self.identity.rank,
            headers=self.identity.headers,
            drained=self.drained,
            asleep=self._is_asleep,
        )
        return self._described

    def _log_change(self, new: Description) -> None:
        old = self.description
        if old and (old.state, old.reasons) == (new.state, new.reasons):
            return
        if new.state != "live":
            log.info("%s: %s", self.identity.name, new.state)
        else:
            why = f" ({'; '.join(new.reasons)})" if new.reasons else ""
            log.info("%s: live, %s%s", self.identity.name, new.accuracy, why)
