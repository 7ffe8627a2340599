"""Decodes the messages of one source, and passes each batch to the sequencer of its rank."""

import zlib
from collections.abc import Callable, Iterable

from kvbus.base.errors import RefusedError
from kvbus.base.terms import LONGEST_LAG
from kvbus.base.throttle import Throttle
from kvbus.bridge.events.lag import LagMeter
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.ranks import Rank, Ranks
from kvbus.bridge.events.resets import BatchId
from kvbus.bridge.events.sequencer import NumberedBatch
from kvbus.bridge.events.worker import UNDECODABLE, BridgeWorker

_FINGERPRINTED_BYTES = 512  # the start of a message holds its timestamp, which sets it apart
_SHORTEST_RUN = 3  # fewer messages are quicker to take one by one


class Feed:
    """What happens on one source, which is a socket or a polled URL. Its reader calls these methods with the time.

    `request_replay` asks the engine's replay socket for the batches from a number. With `one_rank`, every
    batch goes to one worker, whatever rank it names.

    Attributes:
        name: That of its first worker when it was opened.
        lag: The seconds by which the bridge was behind the engine at the last tick.
        connections: How many times the source has connected.
        resets: How many times an operator has reset one of its workers.
        commanded_at: When an operator last drained or reset one, in microseconds since 1970, or 0.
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
        self.name = identity.name
        self.profile = profile
        self.fingerprint = publisher.fingerprint
        self.ranks = Ranks(publisher, profile, identity, request_replay=request_replay, one_rank=one_rank)
        self.lag = 0.0
        self.connections = 0
        self.resets = 0
        self.commanded_at = 0
        self._publisher = publisher
        self._first = self.ranks.first
        self._doubts: tuple[str, ...] = ()
        self._meter = lag_meter or LagMeter()
        self._backlog = 0.0
        self._warnings = Throttle()
        self._model_confirmed_on: int | None = None

    @property
    def workers(self) -> list[BridgeWorker]:
        return [rank.worker for rank in self.ranks.all]

    @property
    def paused(self) -> bool:
        """Whether a worker is busy with a long pass over its ledger. The reader should then leave messages unread."""
        return any(rank.worker.queue.waiting for rank in self.ranks.all)

    def on_connection(self, connected: bool, now: float) -> None:
        self.connections += connected
        self._meter.reconnected()
        for rank in self.ranks.all:
            if connected:
                rank.sequencer.connected(now)
            else:
                rank.sequencer.disconnected()
            self._sync_state(rank)

    def await_snapshot(self, now: float) -> None:
        """The reader has connected to a tap, which will send a snapshot. The worker is hidden until it ends."""
        self._first.sequencer.await_snapshot()
        self.on_connection(True, now)

    def snapshot_ended(self) -> None:
        self._first.sequencer.snapshot_ended()
        self._sync_state(self._first)

    def confirm_model(self, connection: int) -> None:
        """Record that the engine named its model during this connection, counted as in `connections`.

        An engine may come back with another model, so after a reconnection the workers stay `syncing`
        until this is called again.
        """
        self._model_confirmed_on = max(connection, 1)
        for rank in self.ranks.all:
            self._sync_state(rank)

    def set_unresponsive(self, unresponsive: bool) -> None:
        """The engine's process has stopped answering pings, or answers them again."""
        for rank in self.ranks.all:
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
            for rank in self.ranks.all:
                self._sync_state(rank)

    def stalled(self, now: float) -> None:
        """The bridge itself was paused for a while, and may have missed messages."""
        self._first.sequencer.stalled(now)
        self._sync_state(self._first)

    def on_run(self, run: list[list[bytes]], now: float) -> None:
        """Take live ZMQ messages that have arrived together, with the effect of `on_frames` for each."""
        if len(run) < _SHORTEST_RUN or not self._apply_run(run, now):
            for frames in run:
                self.on_frames(frames, now)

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

    def tick(self, now: float) -> None:
        self._measure_lag(now)
        for rank in self.ranks.all:
            rank.worker.tick(now)
        sequencer = self._first.sequencer  # only the first rank can have a replay socket
        before = sequencer.state
        (sequencer.paused if self.paused else sequencer.tick)(now)
        if before != sequencer.state or before == "syncing":
            self._sync_state(self._first)

    def configure(self, profile: Profile) -> None:
        self.profile = profile
        for rank in self.ranks.all:
            rank.worker.configure(profile)
            self._sync_state(rank)

    def reset(self, rank: Rank, adapter: str | None, now: float) -> None:
        """An operator says that this rank's cache is empty, or has nothing of this adapter."""
        self.resets += 1
        rank.sequencer.reset(adapter, now)
        self._sync_state(rank)

    def resume(self, rank: Rank, last: BatchId | None) -> None:
        """This rank's worker has been restored from a checkpoint, which was taken after the batch `last`."""
        rank.sequencer.resume(last, self._publisher.clock())
        self._sync_state(rank)

    def finish(self) -> None:
        """Block until the feed is not `paused`."""
        while self.paused:
            for worker in self.workers:
                worker.queue.finish()

    def close(self) -> None:
        self.ranks.close()

    def _measure_lag(self, now: float) -> None:
        self.lag = max(self._backlog, self._meter.seconds(now))
        if self.lag > LONGEST_LAG and self._warnings.allows("lag", now):
            self._first.worker.warn(
                f"the bridge is over {LONGEST_LAG:.0f} seconds behind the engine, so the worker matches nothing "
                "until it catches up; check the link to the engine, and the bridge's CPU"
            )
        for rank in self.ranks.all:
            worker, sequencer = rank
            if worker.lag != self.lag:
                worker.lag = self.lag
                worker.counters["lag_ms"] = int(1000 * self.lag)
                sequencer.set_lag(self.lag)
                self._sync_state(rank)

    def _apply_run(self, run: list[list[bytes]], now: float) -> bool:
        """Apply the messages in one step, if they are simply the first rank's next batches. Otherwise apply none."""
        worker, sequencer = self._first
        if (start := sequencer.next_in_steady_flow) is None or worker.queue.waiting:
            return False
        try:
            _, numbers, payloads = zip(*run, strict=True)
            if list(numbers) != [number.to_bytes(8) for number in range(start, start + len(run))]:
                return False
            batches = self.profile.engine.decode_run(payloads)
            ((rank, own_number),) = {(batch.rank, batch.sequence) for batch in batches}
            if own_number is not None or self.ranks.numbered(rank) is not self._first:
                return False
        except Exception:  # `on_frames` finds the message that is at fault
            return False
        self._meter.observe(start + len(run) - 1, batches[-1].timestamp, len(payloads[-1]), now)
        sequencer.live_run(map(_fingerprint, payloads), [batch.events for batch in batches], now)
        worker.counters["batches"] += len(run) - len(batches)  # those that the plugin has joined to others
        self._publisher.changed(worker)
        return True

    def _decode(self, sequence: int | None, payload: bytes) -> Iterable[tuple[Rank, NumberedBatch]]:
        size = len(payload)
        fingerprint = 0 if sequence is None else _fingerprint(payload)
        try:
            found = []
            for batch in self.profile.engine.decode(payload):
                number = sequence if batch.sequence is None else batch.sequence
                if number is None or number < 0:
                    raise RefusedError("a batch has no sequence number")
                rank = self.ranks.by_number.get(batch.rank) or self.ranks.numbered(batch.rank)
                found.append((rank, NumberedBatch(number, fingerprint, batch.events, size, batch.timestamp)))
            return found
        except Exception as error:
            self._first.worker.log_plugin_error("decode a message", error)
            if sequence is not None and len(self.ranks.all) == 1:
                # Let it use up its sequence number, so that the next message is not also taken for a gap.
                return [(self._first, NumberedBatch(sequence, fingerprint, UNDECODABLE))]
            self._lose_undecodable()
            return ()

    def _lose_undecodable(self) -> None:
        for rank in self.ranks.all:
            rank.worker.lose_undecodable()
            self._sync_state(rank)

    def _sync_state(self, rank: Rank) -> None:
        """Copy the sequencer's state to its worker, and have the worker published."""
        worker, sequencer = rank
        worker.doubts = self._doubts
        state = sequencer.state
        if self._model_confirmed_on and self._model_confirmed_on < self.connections and state == "live":
            state = "syncing"
        worker.set_state(state)
        worker.counters["gaps"] = sequencer.gaps
        self._publisher.changed(worker)


def _fingerprint(payload: bytes) -> int:
    return zlib.crc32(payload[:_FINGERPRINTED_BYTES], len(payload)) or 1
