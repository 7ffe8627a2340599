"""One source's messages, shared out to a sequencer and a worker for each rank. No I/O and no clock."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from kvbus.bridge.logic.checkpoint import Checkpoint, Owner, SavedRank, digest_of
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.sequencer import Numbered, Sequencer
from kvbus.bridge.logic.worker import UNDECODABLE, BridgeWorker, Profile, RankIdentity
from kvbus.plugin import Batch

_MOST_RANKS = 1024
_LONGEST_LAG = 3.0
_FINGERPRINTED = 512  # leading bytes, which hold the batch's time


class _Rank(NamedTuple):
    worker: BridgeWorker
    sequencer: Sequencer


class Feed:
    def __init__(
        self,
        publisher: Publisher,
        profile: Profile,
        identity: RankIdentity,
        *,
        ask: Callable[[int], None] | None = None,
        one_rank: bool = False,
    ) -> None:
        """`ask` requests a replay. With `one_rank`, the rank on a batch is ignored."""
        self._publisher, self._profile, self._one_rank = publisher, profile, one_rank
        self.on_reset: Callable[[], None] = lambda: None
        self._first = self._open(identity, ask)  # stands for whichever rank speaks first
        self._ranks: dict[int | None, _Rank] = {}
        self._all = [self._first]
        self.connections = 0
        self._confirmed: int | None = None
        self.owner = Owner(identity.name, profile.engine.name, profile.model, publisher.fingerprint)

    @property
    def workers(self) -> list[BridgeWorker]:
        return [rank.worker for rank in self._all]

    def connection(self, connected: bool, now: float) -> None:
        self.connections += connected
        for rank in self._all:
            if connected:
                rank.sequencer.connected(now)
            else:
                rank.sequencer.disconnected()
            self._note(rank)

    def confirm(self, connection: int) -> None:
        """The model was right on this connection. On a later one the workers hide until this is said again."""
        self._confirmed = max(connection, 1)
        for rank in self._all:
            self._note(rank)

    def frozen(self, frozen: bool) -> None:
        for rank in self._all:
            rank.sequencer.frozen(frozen)
            self._note(rank)

    def backlog(self, seconds: float) -> None:
        """For this long, messages have been arriving faster than they are read."""
        for rank in self._all:
            rank.worker.counters["lag_ms"] = int(1000 * seconds)
            if rank.sequencer.behind != (seconds > _LONGEST_LAG):
                rank.sequencer.behind = seconds > _LONGEST_LAG
                self._note(rank)

    def stalled(self, now: float) -> None:
        self._first.sequencer.stalled(now)
        self._note(self._first)

    def frames(self, frames: list[bytes], now: float) -> None:
        """A ZMQ message: topic, sequence number and payload."""
        if len(frames) == 3 and len(frames[1]) == 8:
            self.message(int.from_bytes(frames[1]), frames[2], now)
        else:
            self._garbled()

    def message(self, sequence: int | None, payload: bytes, now: float) -> None:
        for rank, batch in self._batches(sequence, payload):
            if rank.sequencer.live(batch, now):
                self._note(rank)
            else:
                self._publisher.changed(rank.worker)

    def replay_frames(self, frames: list[bytes], now: float) -> None:
        """Part of a replay, with or without a topic frame. An empty payload ends it."""
        if len(frames) < 3 or len(frames[-2]) != 8:
            return
        if frames[-1]:
            for rank, batch in self._batches(int.from_bytes(frames[-2]), frames[-1]):
                rank.sequencer.replayed(batch, now)
        else:
            self._first.sequencer.replay_ended(now)
        self._note(self._first)

    def tick(self, now: float) -> None:
        for rank in self._all:
            rank.worker.tick(now)
        sequencer = self._first.sequencer  # no other has a replay
        before = sequencer.state
        sequencer.tick(now)
        if before != sequencer.state or before == "syncing":
            self._note(self._first)

    def configure(self, profile: Profile) -> None:
        self._profile = profile
        for rank in self._all:
            rank.worker.configure(profile)
            self._note(rank)

    @property
    def progress(self) -> object:
        """Differs whenever there is something new to save."""
        return [(w.epoch, w.sequence, w.counters["resets"], sequencer.last) for w, sequencer in self._all]

    def save(self) -> Checkpoint:
        ranks = self._ranks.items() or [(None, self._first)]
        saved = [
            SavedRank(n, r.sequencer.last, r.worker.ledger.save(), r.worker.translator.save())
            for n, r in ranks
        ]
        return Checkpoint(self.owner, digest_of(self._profile.options), saved)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Before anything else. Raises ValueError, with the cause, and then goes on as if it were new."""
        for key, theirs in msgspec.structs.asdict(checkpoint.owner).items():
            if theirs != getattr(self.owner, key):
                raise ValueError(f"was made for another {key}")
        same_options = checkpoint.options == digest_of(self._profile.options)
        try:
            ranks = {self._rank_of(Batch(None, saved.rank)): saved for saved in checkpoint.ranks}
            for rank, saved in ranks.items():
                rank.worker.restore(saved.ledger, saved.translator, same_options=same_options)
        except ValueError:
            for rank in self._all:
                rank.worker.restart()
                rank.sequencer.resume(None)
                self._note(rank)
            raise
        for rank, saved in ranks.items():
            rank.sequencer.resume(saved.last if same_options else None)
            self._note(rank)

    def close(self) -> None:
        for rank in self._all:
            self._publisher.remove(rank.worker)

    def _batches(self, sequence: int | None, payload: bytes) -> Iterable[tuple[_Rank, Numbered]]:
        fingerprint = 0 if sequence is None else zlib.crc32(payload[:_FINGERPRINTED], len(payload)) or 1
        try:
            found = []
            for batch in self._profile.engine.decode(payload):
                number = sequence if batch.sequence is None else batch.sequence
                if number is None or number < 0:
                    raise ValueError("a batch has no sequence number")
                rank = self._ranks.get(batch.rank) or self._rank_of(batch)
                found.append((rank, Numbered(number, fingerprint, batch.events, len(payload))))
            return found
        except Exception:
            if sequence is not None and len(self._all) == 1:  # it takes its turn, so it makes no gap too
                return [(self._first, Numbered(sequence, fingerprint, UNDECODABLE))]
            self._garbled()
            return ()

    def _rank_of(self, batch: Batch) -> _Rank:
        number = batch.rank
        if number is None or self._one_rank:
            return self._first
        if rank := self._ranks.get(number):
            return rank
        if not 0 <= number < 2**31 or len(self._ranks) == _MOST_RANKS:
            raise ValueError("a rank is out of range")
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
        rank = self._ranks[number] = self._open(
            RankIdentity(f"{self._profile.instance}/{number}", number), None
        )
        self._all.append(rank)
        return rank

    def _open(self, identity: RankIdentity, ask: Callable[[int], None] | None) -> _Rank:
        worker = self._publisher.add(self._profile, identity)
        worker.on_reset = lambda: self.on_reset()
        return _Rank(worker, Sequencer(worker, ask, self._profile.engine.gap_cause))

    def _garbled(self) -> None:
        for rank in self._all:
            rank.worker.garbled()
            self._note(rank)

    def _note(self, rank: _Rank) -> None:
        worker, sequencer = rank
        worker.state = sequencer.state
        if self._confirmed and self._confirmed < self.connections and worker.state == "live":
            worker.state = "syncing"
        worker.counters["gaps"] = sequencer.gaps
        self._publisher.changed(worker)
