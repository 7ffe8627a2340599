"""One source's messages, shared out to a sequencer and a worker for each rank. No I/O and no clock."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from kvbus.bridge.publisher import Publisher
from kvbus.bridge.sequencer import Numbered, Sequencer
from kvbus.bridge.worker import UNDECODABLE, Profile, Seat, Worker
from kvbus.plugin import Batch

_MOST_RANKS = 1024
_FINGERPRINTED = 512  # leading bytes, which hold the batch's time


class _Rank(NamedTuple):
    worker: Worker
    sequencer: Sequencer


class Feed:
    def __init__(
        self,
        publisher: Publisher,
        profile: Profile,
        seat: Seat,
        *,
        ask: Callable[[int], None] | None = None,
        one_rank: bool = False,
    ) -> None:
        """`ask` requests a replay. With `one_rank`, the rank on a batch is ignored."""
        self._publisher, self._profile, self._one_rank = publisher, profile, one_rank
        self._first = self._open(seat, ask)  # stands for whichever rank speaks first
        self._ranks: dict[int, _Rank] = {}
        self._all = [self._first]

    @property
    def workers(self) -> list[Worker]:
        return [rank.worker for rank in self._all]

    def connection(self, connected: bool, now: float) -> None:
        for rank in self._all:
            if connected:
                rank.sequencer.connected(now)
            else:
                rank.sequencer.disconnected()
            self._note(rank)

    def frames(self, frames: list[bytes], now: float) -> None:
        """A ZMQ message: topic, sequence number and payload."""
        if len(frames) == 3 and len(frames[1]) == 8:
            self.message(int.from_bytes(frames[1]), frames[2], now)
        else:
            self._garbled()

    def message(self, sequence: int | None, payload: bytes, now: float) -> None:
        for rank, batch in self._batches(sequence, payload):
            rank.sequencer.live(batch, now)
            self._note(rank)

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
                found.append((self._rank_of(batch), Numbered(number, fingerprint, batch.events)))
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
            first.seat = replace(first.seat, rank=number)
            self._ranks[number] = self._first
            return self._first
        # Several ranks share this source, so each is named by its rank.
        if first.seat.name == self._profile.instance:
            self._publisher.reseat(first, replace(first.seat, name=f"{first.seat.name}/{first.seat.rank}"))
        rank = self._ranks[number] = self._open(Seat(f"{self._profile.instance}/{number}", number), None)
        self._all.append(rank)
        return rank

    def _open(self, seat: Seat, ask: Callable[[int], None] | None) -> _Rank:
        worker = self._publisher.add(self._profile, seat)
        return _Rank(worker, Sequencer(worker, ask, self._profile.engine.gap_cause))

    def _garbled(self) -> None:
        for rank in self._all:
            rank.worker.garbled()
            self._note(rank)

    def _note(self, rank: _Rank) -> None:
        worker, sequencer = rank
        worker.state = sequencer.state
        worker.counters["gaps"] = sequencer.gaps
        self._publisher.changed(worker)
