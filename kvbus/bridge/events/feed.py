"""Decodes the messages of one source, and passes each batch to the sequencer of its rank."""

import logging
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from kvbus.base.errors import RefusedError
from kvbus.base.terms import LONGEST_LAG
from kvbus.base.throttle import Throttle
from kvbus.bridge.checkpoints.file_format import Checkpoint, Owner, SavedRank, digest_of
from kvbus.bridge.events.lag import LagMeter
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.resets import BatchId, SavedResets
from kvbus.bridge.events.sequencer import NumberedBatch, Sequencer
from kvbus.bridge.events.worker import (
    SAVED_BLOCK_BYTES,
    UNDECODABLE,
    BridgeWorker,
    Profile,
    RankIdentity,
    ResetConfirmation,
    ResetOutcome,
    RestoreCallback,
    SavedWorker,
    raise_if_any,
)
from kvbus.plugin import Batch

log = logging.getLogger("kvbus")

_MOST_RANKS = 1024
_FINGERPRINTED_BYTES = 512  # the start of a message holds its timestamp, which sets it apart
_SETTLING_TIME = 1.0  # seconds
_NO_CHECKPOINT = (
    "the bridge keeps no checkpoint, so if it restarts, replay may bring the blocks back; set `checkpoint`"
)
_UNSAVED_DRAIN = ResetOutcome(
    warning="the bridge keeps no checkpoint, so it forgets this if it restarts; set `checkpoint`"
)


class _Rank(NamedTuple):
    worker: BridgeWorker
    sequencer: Sequencer


class Feed:
    """The workers behind one source: one socket, or one polled URL.

    A source usually carries one rank, but a polled engine may mix several, so a worker is added for each
    new rank that a batch names. A reader calls these methods as things happen, and passes the time in.

    `request_replay` asks the engine's replay socket for the batches from a number. With `one_rank`, every
    batch goes to one worker, whatever rank it names.

    Attributes:
        lag: The seconds by which the bridge was behind the engine at the last tick.
        on_reset: Saves the workers after a reset, and then confirms it. The checkpoint store replaces this.
        on_drain: The same, after a drain.
    """

    def __init__(
        self,
        publisher: Publisher,
        profile: Profile,
        identity: RankIdentity,
        *,
        request_replay: Callable[[int], None] | None = None,
        one_rank: bool = False,
        lag_meter: LagMeter | None = None,
    ) -> None:
        self._publisher, self._profile, self._one_rank = publisher, profile, one_rank
        self._doubts: tuple[str, ...] = ()
        self._meter, self._backlog, self.lag = lag_meter or LagMeter(), 0.0, 0.0
        self._warnings, self._resets = Throttle(), 0
        self._unconfirmed: list[ResetConfirmation] = []
        self._confirm_by = 0.0
        self.on_reset: Callable[[ResetConfirmation], None] = self._confirm_unsaved
        self.on_drain: Callable[[ResetConfirmation], None] = lambda confirm: confirm(_UNSAVED_DRAIN)
        self._first = self._add_rank(identity, request_replay)  # takes the rank of the first batch
        self._ranks: dict[int | None, _Rank] = {}
        self._all = [self._first]
        self.connections = 0  # how many times the source has connected
        self._model_confirmed_on: int | None = None
        self.owner = Owner(identity.name, profile.engine.name, profile.model, publisher.fingerprint)
        self._first.sequencer.resets.restore(publisher.past_resets.pop(identity.name, SavedResets()))

    @property
    def workers(self) -> list[BridgeWorker]:
        return [rank.worker for rank in self._all]

    @property
    def paused(self) -> bool:
        """Whether a worker is busy with a long pass over its ledger. The reader should then leave messages unread."""
        return any(rank.worker.queue.waiting for rank in self._all)

    def on_connection(self, connected: bool, now: float) -> None:
        self.connections += connected
        self._meter.reconnected()
        for rank in self._all:
            if connected:
                rank.sequencer.connected(now)
            else:
                rank.sequencer.disconnected()
            self._sync_state(rank)

    def confirm_model(self, connection: int) -> None:
        """Record that the engine named its model during this connection, counted as in `connections`.

        An engine may come back with another model, so after a reconnection the workers stay `syncing`
        until this is called again.
        """
        self._model_confirmed_on = max(connection, 1)
        for rank in self._all:
            self._sync_state(rank)

    def set_unresponsive(self, unresponsive: bool) -> None:
        """The engine's process has stopped answering pings, or answers them again."""
        for rank in self._all:
            rank.sequencer.set_unresponsive(unresponsive)
            self._sync_state(rank)

    def set_backlog(self, seconds: float) -> None:
        """For this long, there have been messages that the reader has not handed over."""
        self._backlog = seconds

    def set_doubt(self, reason: str, applies: bool) -> None:
        """Label the workers `estimate` while a fault of the source may make them err either way.

        Unlike a ledger's caveat, this outlasts a restart of the engine, and is not kept in a checkpoint.
        """
        if (reason in self._doubts) != applies:
            self._doubts = (
                (*self._doubts, reason) if applies else tuple(r for r in self._doubts if r != reason)
            )
            for rank in self._all:
                self._sync_state(rank)

    def stalled(self, now: float) -> None:
        """The bridge itself was paused for a while, and may have missed messages."""
        self._first.sequencer.stalled(now)
        self._sync_state(self._first)

    def on_frames(self, frames: list[bytes], now: float) -> None:
        """Take a live ZMQ message, whose frames are a topic, a sequence number and a payload."""
        if len(frames) == 3 and len(frames[1]) == 8:
            self.on_message(int.from_bytes(frames[1]), frames[2], now)
        else:
            self._lose_undecodable()

    def on_message(self, sequence: int | None, payload: bytes, now: float) -> None:
        """Take a live payload. `sequence` is None if the batches inside carry their own numbers."""
        for rank, batch in self._decode(sequence, payload):
            if sequence is not None:
                self._meter.observe(sequence, batch.timestamp, batch.size, now)
            if rank.sequencer.live(batch, now):
                self._sync_state(rank)
            else:
                self._publisher.changed(rank.worker)

    def on_replay_frames(self, frames: list[bytes], now: float) -> None:
        """Take a message from the replay socket, with or without a topic. An empty payload is the last."""
        if len(frames) < 3 or len(frames[-2]) != 8:
            return
        if frames[-1]:
            self._meter.replayed(int.from_bytes(frames[-2]))
            for rank, batch in self._decode(int.from_bytes(frames[-2]), frames[-1]):
                rank.sequencer.replayed(batch, now)
        else:
            self._first.sequencer.replay_ended(now)
        self._sync_state(self._first)
        self._confirm_resets(now)

    def tick(self, now: float) -> None:
        self._measure_lag(now)
        for rank in self._all:
            rank.worker.tick(now)
        sequencer = self._first.sequencer  # only the first rank can have a replay socket
        before = sequencer.state
        (sequencer.paused if self.paused else sequencer.tick)(now)
        if before != sequencer.state or before == "syncing":
            self._sync_state(self._first)
        self._confirm_resets(now)

    def configure(self, profile: Profile) -> None:
        self._profile = profile
        for rank in self._all:
            rank.worker.configure(profile)
            self._sync_state(rank)

    @property
    def progress(self) -> object:
        """A value that changes whenever there is something new to save in a checkpoint."""
        return [(w.epoch, w.sequence, w.drained, self._resets, s.resets.save(), s.last) for w, s in self._all]

    def save_in_turn(self, then: Callable[[Checkpoint | None], None]) -> None:
        """Pass on a checkpoint of this moment, or None if there can be none. A large one comes later."""
        ranks = list(self._ranks.items()) or [(None, self._first)]
        options, saved = digest_of(self._profile), dict[int | None, SavedRank | None]()

        def save_rank(number: int | None, worker: BridgeWorker, sequencer: Sequencer) -> None:
            last, resets = sequencer.last, sequencer.resets.save()

            def collect(state: SavedWorker | None) -> None:
                saved[number] = SavedRank(number, last, *state, resets, worker.drained) if state else None
                if len(saved) == len(ranks):
                    usable = [rank for each, _ in ranks if (rank := saved[each])]
                    then(Checkpoint(self.owner, options, usable) if len(usable) == len(ranks) else None)

            worker.save(collect)

        for number, rank in ranks:
            save_rank(number, *rank)

    def finish(self) -> None:
        """Block until the feed is not `paused`."""
        while self.paused:
            for worker in self.workers:
                worker.queue.finish()

    def save(self) -> Checkpoint | None:
        """As `save_in_turn`, but wait for the checkpoint and return it."""
        results: list[Checkpoint | None] = []
        self.save_in_turn(results.append)
        self.finish()
        return results[0]

    def resume(self, checkpoint: Checkpoint, then: RestoreCallback = raise_if_any) -> None:
        """Restore the workers from a checkpoint. Call it before the first message.

        `then` is called when that is done, which is later if they are large. It is given None or, if the
        checkpoint cannot be used and the feed is left as new, a ValueError. Its text says what is wrong, such as
        "was made for another model", and is logged after the file's name.
        """
        try:
            ranks = self._ranks_in(checkpoint)
        except ValueError as error:
            then(error)
            return
        same_options, results = checkpoint.options == digest_of(self._profile), list[Exception | None]()

        def collect(result: Exception | None) -> None:
            results.append(result)
            if len(results) < len(ranks):
                return
            if error := next(filter(None, results), None):
                for rank in self._all:
                    rank.worker.restart()
                    self._resume_rank(rank, None)
            then(error)

        for rank, saved in ranks.items():
            rank.worker.drained = saved.drained
            rank.worker.restore(saved.ledger, saved.translator, same_options=same_options, then=collect)
            if not any(results):
                self._resume_rank(rank, saved.last if same_options else None)

    def resume_from(self, read: Callable[[], Checkpoint], size: int, then: RestoreCallback) -> None:
        """As `resume`, with a checkpoint of about `size` bytes that has yet to be read. The feed pauses meanwhile."""

        def work() -> Checkpoint | Exception:
            try:
                return read()
            except (OSError, ValueError) as error:
                return error

        def go_on(result: Checkpoint | Exception) -> None:
            if isinstance(result, Exception):
                then(result)
            else:
                self.resume(result, then)

        queue = self._first.worker.queue
        queue.run(lambda: queue.visit(size // SAVED_BLOCK_BYTES, work, go_on))

    def close(self) -> None:
        if (resets := self._first.sequencer.resets).active:
            self._publisher.past_resets[self.owner.worker] = resets.save()
        for rank in self._all:
            if rank.worker.drained:
                self._publisher.past_drains.add(rank.worker.identity.name)
            self._publisher.remove(rank.worker)
            rank.worker.close()

    def _ranks_in(self, checkpoint: Checkpoint) -> dict[_Rank, SavedRank]:
        if not checkpoint.ranks:
            raise ValueError("is damaged")
        # Each reset names its own batch, so they hold even if nothing else in the checkpoint does.
        self._first.sequencer.resets.restore(checkpoint.ranks[0].resets)
        self._first.worker.drained = checkpoint.ranks[0].drained
        for key, theirs in msgspec.structs.asdict(checkpoint.owner).items():
            if theirs != getattr(self.owner, key):
                raise ValueError(f"was made for another {key}")
        return {self._rank_of(Batch(None, saved.rank)): saved for saved in checkpoint.ranks}

    def _resume_rank(self, rank: _Rank, last: BatchId | None) -> None:
        rank.sequencer.resume(last, self._publisher.clock())
        self._sync_state(rank)

    def _measure_lag(self, now: float) -> None:
        self.lag = max(self._backlog, self._meter.seconds(now))
        if self.lag > LONGEST_LAG and self._warnings.allows("lag", now):
            self._first.worker.warn(
                f"the bridge is over {LONGEST_LAG:.0f} seconds behind the engine, so the worker matches nothing "
                "until it catches up; check the link to the engine, and the bridge's CPU"
            )
        for rank in self._all:
            worker, sequencer = rank
            if worker.lag != self.lag:
                worker.lag, worker.counters["lag_ms"] = self.lag, int(1000 * self.lag)
                sequencer.set_lag(self.lag)
                self._sync_state(rank)

    def _reset(self, rank: _Rank, adapter: str | None, confirm: ResetConfirmation) -> None:
        of_adapter = f", of the adapter {adapter!r}" if adapter else ""
        log.info("%s: reset by an operator%s", rank.worker.identity.name, of_adapter)
        self._resets += 1
        rank.sequencer.reset(adapter, self._publisher.clock())
        self._unconfirmed.append(confirm)
        self._confirm_by = self._publisher.clock() + _SETTLING_TIME * (rank.sequencer.state == "live")
        self._sync_state(rank)
        self._confirm_resets(self._publisher.clock())

    def _drain(self, worker: BridgeWorker, drained: bool, confirm: ResetConfirmation) -> None:
        log.info(
            "%s: %s by an operator", worker.identity.name, "drained" if drained else "returned to service"
        )
        worker.drained = drained
        self._publisher.changed(worker)
        self.on_drain(confirm)

    def _confirm_resets(self, now: float) -> None:
        """Give a reset a moment to settle first. One that is saved unsettled costs the worker its accuracy."""
        if self._unconfirmed and (now >= self._confirm_by or not self._first.sequencer.resets.unsettled):
            confirms, self._unconfirmed = self._unconfirmed, []
            for confirm in confirms:
                self.on_reset(confirm)

    def _confirm_unsaved(self, confirm: ResetConfirmation) -> None:
        confirm(ResetOutcome(warning=_NO_CHECKPOINT if self._first.sequencer.request_replay else ""))

    def _decode(self, sequence: int | None, payload: bytes) -> Iterable[tuple[_Rank, NumberedBatch]]:
        size = len(payload)
        fingerprint = 0 if sequence is None else zlib.crc32(payload[:_FINGERPRINTED_BYTES], size) or 1
        try:
            found = []
            for batch in self._profile.engine.decode(payload):
                number = sequence if batch.sequence is None else batch.sequence
                if number is None or number < 0:
                    raise RefusedError("a batch has no sequence number")
                rank = self._ranks.get(batch.rank) or self._rank_of(batch)
                found.append((rank, NumberedBatch(number, fingerprint, batch.events, size, batch.timestamp)))
            return found
        except Exception as error:
            self._first.worker.log_plugin_error("decode a message", error)
            if sequence is not None and len(self._all) == 1:
                # Let it use up its sequence number, so that the next message is not also taken for a gap.
                return [(self._first, NumberedBatch(sequence, fingerprint, UNDECODABLE))]
            self._lose_undecodable()
            return ()

    def _rank_of(self, batch: Batch) -> _Rank:
        number = batch.rank
        if number is None or self._one_rank:
            return self._first
        if rank := self._ranks.get(number):
            return rank
        if not 0 <= number < 2**31 or len(self._ranks) == _MOST_RANKS:
            raise RefusedError("a rank is out of range")
        first = self._first.worker
        if not self._ranks:
            first.identity = replace(first.identity, rank=number)
            self._ranks[number] = self._first
            return self._first
        # Several ranks share this source, so each is named by its rank.
        if first.identity.name == self._profile.instance:
            self._publisher.rename(
                first, replace(first.identity, name=f"{first.identity.name}/{first.identity.rank}")
            )
        rank = self._ranks[number] = self._add_rank(
            RankIdentity(f"{self._profile.instance}/{number}", number), None
        )
        self._all.append(rank)
        return rank

    def _add_rank(self, identity: RankIdentity, request_replay: Callable[[int], None] | None) -> _Rank:
        worker = self._publisher.add(self._profile, identity)
        worker.doubts = self._doubts
        rank = _Rank(worker, Sequencer(worker, request_replay, self._profile.engine.gap_cause))
        worker.on_reset = lambda adapter, confirm: self._reset(rank, adapter, confirm)
        worker.on_drain = lambda drained, confirm: self._drain(worker, drained, confirm)
        worker.drained = identity.name in self._publisher.past_drains
        self._publisher.past_drains.discard(identity.name)
        return rank

    def _lose_undecodable(self) -> None:
        for rank in self._all:
            rank.worker.lose_undecodable()
            self._sync_state(rank)

    def _sync_state(self, rank: _Rank) -> None:
        """Copy the sequencer's state to its worker, and have the worker published."""
        worker, sequencer = rank
        state, worker.doubts = sequencer.state, self._doubts
        if self._model_confirmed_on and self._model_confirmed_on < self.connections and state == "live":
            state = "syncing"
        worker.set_state(state)
        worker.counters["gaps"] = sequencer.gaps
        self._publisher.changed(worker)
