"""The bridge's model of one KV cache, which is one data-parallel rank of an engine."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import LIVE, Accuracy, EngineLoad, State
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.events.ledger_queue import LedgerQueue, Threads
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.worker_stream import WorkerStream
from kvbus.plugin import Errs, Scope, Translator
from kvbus.plugin.ledger import BridgeLedger, SavedLedger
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


RestoreCallback: TypeAlias = Callable[[Exception | None], None]


def raise_if_any(error: Exception | None) -> None:
    if error:
        raise error


class SavedWorker(NamedTuple):
    ledger: SavedLedger
    translator: msgspec.Raw


class BridgeWorker:
    """One worker's ledger, and the plugin's translator that writes to it.

    A `Sequencer` hands it batches in order, and the `Publisher` collects its updates and heartbeats.

    A large ledger is sometimes in another thread. The methods here therefore run as steps of `queue`, and the
    properties `ledger` and `translator` refuse to give either out meanwhile.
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
        self.profile = profile
        self.identity = identity
        self.state: State = "connecting"
        self.lag = 0.0  # seconds by which the ledger is known to be behind the engine
        self.drained = False
        self.doubts: tuple[str, ...] = ()  # see `Feed.set_doubt`
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self.queue = LedgerQueue(threads, clock, self._on_idle)
        self.stream = WorkerStream(new_epoch, clock)
        self._canonical = canonical
        self._clock = clock
        self._on_change = on_change
        self._batches_at_last_tick = -1
        self._idle_since = 0.0
        self._load: EngineLoad | None = None
        self._load_at = 0.0
        self._is_asleep = False
        self._earlier_clears = 0
        self._plugin_errors = Throttle()
        self._is_hidden = False  # until the queue is empty, as its steps may remove what is published
        self._new_ledger()
        self._described_from: object = None
        self._described = self._describe()
        self._ledger_counters = self._count()

    @property
    def ledger(self) -> BridgeLedger:
        """For a step of `queue`. Other code uses `idle_ledger`."""
        self.queue.require_ledger()
        return self._ledger

    @property
    def translator(self) -> Translator[Any]:
        self.queue.require_ledger()
        return self._translator

    @property
    def idle_ledger(self) -> BridgeLedger | None:
        """The ledger, or None while another thread has it or steps are waiting for it."""
        return None if self.queue.waiting else self._ledger

    def restart(self, *, is_clear: bool = True) -> None:
        """Start again with an empty ledger and a new translator. `is_clear` says that the cache is empty too."""

        def step() -> None:
            old = self._ledger
            self._earlier_clears += old.clears + is_clear
            if not self._replace_ledger():
                return
            if not is_clear:
                self._ledger.keep_evidence_of(old)
            self._free(old)

        self._run_hidden(step)

    def close(self) -> None:
        self.queue.run(lambda: self._free(self._ledger))

    def begin_epoch(self) -> None:
        native = self._ledger.native
        self.stream.begin_epoch(native.count, native.digest)
        self._unsent: list[tuple[bytes, bytes]] = []  # the results of flushes in another thread

    def set_state(self, state: State) -> None:
        self.state = state
        self._is_hidden |= self.queue.waiting and state != LIVE

    def set_load(self, load: EngineLoad | None, at: float) -> None:
        """Take the engine's report, which the bridge asked for at this time."""
        self._load = load
        self._load_at = at
        if self._is_asleep != bool(load and load.asleep):
            self._is_asleep = not self._is_asleep
            log.info("%s: the engine %s", self.identity.name, "is asleep" if self._is_asleep else "has woken")
            if self._is_asleep:  # it announces an emptied cache only once it runs again
                self._run_hidden(self._fall_asleep)
            self._on_change(self)

    def _fall_asleep(self) -> None:
        self._earlier_clears += 1
        self._ledger.lost("the engine was put to sleep, which as a rule empties its cache")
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
            self._translator.apply(events)
        except Exception as error:
            self.log_plugin_error("apply a batch of events", error)
            self.counters["undecodable"] += 1
            self._lose(f"the {self.profile.engine.name} plugin's translator failed on a batch of events")
        else:
            if self._ledger.native.flush_cost >= self.queue.long_from:
                self._flush_if_long()

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Tell the translator the adapter and salt of a request that is on its way to an engine."""

        def step() -> None:
            try:
                self._translator.learn(scope, adapter_id)
            except Exception as error:
                self.log_plugin_error("learn a request's adapter and salt", error)

        self.queue.run(step)

    def notice(self, notices: Sequence[str]) -> None:
        """Tell the translator the `Dialect.notices` of a request that is on its way to this worker."""

        def step() -> None:
            try:
                for notice in notices:
                    self._translator.notice(notice)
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
            self._batches_at_last_tick = self.counters["batches"]
            self._idle_since = now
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
            ledger = self._ledger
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
            ledger = self._ledger
            try:
                translator = msgspec.Raw(msgspec.msgpack.encode(self._translator.save()))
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
        """Take up the state in a checkpoint. `checkpoints.feed_state.resume` explains `then`."""

        def load() -> Exception | None:
            try:
                self._ledger.restore(ledger, with_caveats=same_options)
            except Exception as error:
                return error
            return None

        def finish(failure: Exception | None) -> None:
            try:
                raise_if_any(failure)
                self._translator.restore(translator)
            except Exception as error:
                place = type_and_place(error)
                self._replace_ledger()  # one that is partly loaded must not be used at all
                then(ValueError(f"holds a state that this kvbus or its plugin cannot use ({place})"))
                return
            self.begin_epoch()
            self._flush_if_long()
            then(None)

        self.restart(is_clear=False)  # a clear would make routers forget the conversations that are here
        self._run_hidden(lambda: self.queue.visit(len(ledger.native) // SAVED_BLOCK_BYTES, load, finish))

    def configure(self, profile: Profile) -> None:
        if profile.options != self.profile.options:
            self.queue.run(lambda: self._translator.configure(profile.options))
        self.profile = profile

    def updates(self, most_entries: int) -> list[Update]:
        """What has changed since the last call, in updates of at most `most_entries` entries each."""
        if not self.queue.busy:
            self._flush_if_long()
        hashes = marks = b""
        if not self.queue.busy:
            native = self._ledger.native
            hashes, marks = self._ledger.flush()
            if self._unsent:
                hashes, marks = map(b"".join, zip(*self._unsent, (hashes, marks), strict=True))
                self._unsent = []
            self.stream.published = native.count, native.digest
            self.counters["stored_tokens"] += len(marks.translate(None, _EVICTION_MARKS)) * native.block_size
        return self.stream.updates(
            self.identity.name, hashes, marks, self._describe(), lag=self.lag, most_entries=most_entries
        )

    def heartbeat(self, timeout: float) -> Heartbeat:
        """As of the last call to `updates`, so call that first."""
        if not self.queue.busy:
            self._ledger_counters = self._count()
        count, digest = self.stream.published
        return Heartbeat(
            worker=self.identity.name,
            epoch=self.stream.epoch,
            sequence=self.stream.sequence,
            count=count,
            digest=pack_digest(digest),
            description=self.stream.description or self._describe(),
            timeout=timeout,
            counters=self.counters | self._ledger_counters,
            sent=self._clock(),
            lag=self.lag,
            load=self._load if self._clock() - self._load_at < _OLDEST_LOAD else None,
            load_at=self._load_at,
        )

    def snapshot(self, then: Callable[[bytes, bytes], None]) -> None:
        """Pass on every entry's hash and mark as of the last call to `updates`, unless the ledger is busy."""
        if not self.queue.busy:
            native = self._ledger.native
            self.queue.visit(native.names, native.snapshot, lambda entries: then(*entries))

    def goodbye(self, *, is_gone: bool = False) -> Goodbye:
        return Goodbye(self.identity.name, self.stream.epoch, self.stream.sequence, gone=is_gone)

    def _new_ledger(self) -> None:
        ledger = BridgeLedger(self._canonical, self.profile.model)
        ledger.cap(self.profile.max_blocks)
        try:
            self._translator = self.profile.engine.translator(self.profile.options, ledger)
        except KvbusError:
            raise
        except Exception as error:  # its text could quote a salt from the options
            cause = f"the {self.profile.engine.name} plugin could not make a translator"
            raise KvbusError(f"{cause}: {type_and_place(error)}; report this to its author") from None
        self._ledger = ledger
        self.begin_epoch()

    def _replace_ledger(self) -> bool:
        """Return whether that worked. If not, the old ledger and translator go on, as after a loss of events."""
        try:
            self._new_ledger()
        except KvbusError as error:
            self.warn(str(error))
            self._lose(f"the {self.profile.engine.name} plugin could not make a new translator")
            return False
        return True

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
        self._ledger.lost(reason)
        self._flush_if_long()

    def _flush_if_long(self) -> None:
        native = self._ledger.native
        if (cost := native.flush_cost) >= self.queue.long_from:
            self._is_hidden |= native.voided or self.state != LIVE
            self.queue.visit(cost, self._ledger.flush, self._keep_changes)
            self._on_change(self)

    def _keep_changes(self, changes: tuple[bytes, bytes]) -> None:
        if len(changes[1]) > _MOST_CHANGES:
            self._is_hidden = True
            self.begin_epoch()
        else:
            self._unsent.append(changes)

    def _count(self) -> dict[str, int]:
        return self._ledger.counters() | {
            "batches": self.counters["batches"],
            "clears": self._earlier_clears + self._ledger.clears,
        }

    def _describe(self) -> Description:
        state = "syncing" if self._is_hidden and self.state == LIVE else self.state
        if self.queue.busy:
            accuracy = "estimate" if self.doubts else self._described.accuracy
            drained = self.drained or self.profile.drained
            return replace(
                self._described, state=state, accuracy=accuracy, drained=drained, asleep=self._is_asleep
            )
        ledger = self._ledger
        native = ledger.native
        caveats = ledger.caveats()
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
            reserve=self._ledger.reserve,
            whole_prompts=self._ledger.loads_whole_prompts,
            reasons=(*self.doubts, *caveats),
            rank=self.identity.rank,
            headers=self.identity.headers,
            drained=self.drained,
            asleep=self._is_asleep,
        )
        return self._described
