"""The workers behind one source, each with the sequencer that orders its batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kvbus.base.errors import RefusedError
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.resets import SavedResets
from kvbus.bridge.events.sequencer import Sequencer
from kvbus.bridge.events.worker import BridgeWorker

_MOST_RANKS = 1024


class Rank(NamedTuple):
    worker: BridgeWorker
    sequencer: Sequencer


class Ranks:
    """A source usually carries one rank, but a polled engine may mix several, so they are added as they appear.

    Attributes:
        first: It exists from the start, takes the number of the first batch, and alone can have a replay socket.
        by_number: Those whose number a batch has given.
    """

    def __init__(
        self,
        publisher: Publisher,
        profile: Profile,
        identity: RankIdentity,
        *,
        request_replay: Callable[[int], None] | None,
        one_rank: bool,
    ) -> None:
        self._publisher = publisher
        self._name = identity.name
        self._one_rank = one_rank
        self.all: list[Rank] = []
        self.by_number: dict[int | None, Rank] = {}
        self.first = self._add(profile, identity, request_replay)
        self.first.sequencer.resets.restore(publisher.past_resets.pop(self._name, SavedResets()))

    def numbered(self, number: int | None) -> Rank:
        """The rank that a batch with this number is for. It is added if it is new."""
        if number is None or self._one_rank:
            return self.first
        if rank := self.by_number.get(number):
            return rank
        if not 0 <= number < 2**31 or len(self.by_number) == _MOST_RANKS:
            raise RefusedError("a rank is out of range")
        first = self.first.worker
        if not self.by_number:
            first.identity = replace(first.identity, rank=number)
            self.by_number[number] = self.first
            return self.first
        # Several ranks share this source, so each is named by its rank.
        instance = first.profile.instance
        if first.identity.name == instance:
            self._publisher.rename(first, replace(first.identity, name=f"{instance}/{first.identity.rank}"))
        rank = self.by_number[number] = self._add(
            first.profile, RankIdentity(f"{instance}/{number}", number), None
        )
        rank.worker.doubts = first.doubts
        return rank

    def close(self) -> None:
        """Stop publishing the workers. Their resets and drains are kept, in case the source is opened again."""
        if (resets := self.first.sequencer.resets).active:
            self._publisher.past_resets[self._name] = resets.save()
        for worker, _ in self.all:
            if worker.drained:
                self._publisher.past_drains.add(worker.identity.name)
            self._publisher.remove(worker)
            worker.close()

    def _add(
        self, profile: Profile, identity: RankIdentity, request_replay: Callable[[int], None] | None
    ) -> Rank:
        worker = self._publisher.add(profile, identity)
        worker.drained = identity.name in self._publisher.past_drains
        self._publisher.past_drains.discard(identity.name)
        self.all.append(Rank(worker, Sequencer(worker, request_replay, profile.engine.gap_cause)))
        return self.all[-1]
