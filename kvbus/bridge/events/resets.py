"""Keeps the engine's older events from undoing an operator's reset.

An engine knows nothing of a reset, so its replay socket still has the batches that stored the cleared blocks.
They can reach the ledger again in two ways.

- The sequencer loses its position, and replays the engine's life from the start. So each reset is remembered
  with the last batch before it, and is done again whenever that same batch is applied again.
- The batch was still on its way when the reset came. So a reset stays unsettled until the bridge has caught up
  with the engine. If a batch that may be older was applied meanwhile, that is treated as a loss.
"""

from typing import Annotated, Protocol, TypeAlias

import msgspec

# A batch's number and its fingerprint.
BatchId: TypeAlias = tuple[Annotated[int, msgspec.Meta(ge=0)], Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]

_MOST_RESETS = 1024
_OVERTAKEN = "the worker was reset while older events were still on their way"


class ResetSink(Protocol):
    def lose(self, reason: str) -> None:
        """Batches may have been missed, so stop claiming every block."""

    def clear(self, adapter: str | None) -> None:
        """The cache is empty, or has nothing of this adapter."""


class PastReset(msgspec.Struct, frozen=True):
    after: BatchId
    adapter: str | None = None
    is_exact: bool = True  # if not, the reset came at some unknown point before the end of that batch


class SavedResets(msgspec.Struct, frozen=True):
    """The resets in a file. The field names, and those of `PastReset`, are part of the file format."""

    past: tuple[PastReset, ...] = ()
    unsettled: bool = False


class ResetLog:
    """The resets of one worker.

    Attributes:
        active: Whether `applied` needs to be told of each batch.
        unsettled: Whether a batch from before the last reset may still be on its way.
        hides_worker: Whether blocks from before an unsettled reset may be in the ledger.
        redo_due: Whether a replay has stopped short of a reset that it may have undone.
    """

    def __init__(self, sink: ResetSink) -> None:
        self._sink = sink
        self.restore(SavedResets())

    def restore(self, saved: SavedResets) -> None:
        self._past = list(saved.past)
        self.unsettled, self._is_remembered = saved.unsettled, False
        self._backlog_until: float | None = None  # until then, even live batches may be older than the reset
        self.active = bool(saved.past or saved.unsettled)
        self.hides_worker = self.redo_due = False

    def save(self) -> SavedResets:
        return SavedResets(tuple(self._past), self.unsettled)

    def add(self, adapter: str | None, last: BatchId | None, backlog_until: float | None) -> None:
        """Do a reset, which comes after the batch `last` if that is known."""
        self._sink.clear(adapter)
        if last:
            # An earlier reset whose batch lies ahead is kept, as a replay may be on its way there.
            self._past = [
                past
                for past in self._past
                if past.after[0] > last[0] or (adapter and (past.adapter != adapter or not past.is_exact))
            ]
            self._past.append(PastReset(last, adapter))
            if len(self._past) > _MOST_RESETS:
                self._past = [PastReset(max(past.after for past in self._past), is_exact=False)]
        self._is_remembered = bool(last) and (self._is_remembered or not self.unsettled)
        self.active = self.unsettled = True
        self._backlog_until = backlog_until

    def applied(self, batch: BatchId, *, replayed: bool) -> None:
        self.hides_worker |= self.unsettled and (replayed or self._backlog_until is not None)
        self.redo_due = False
        for past in list(self._past):
            # A source with no fingerprints never repeats a batch, so there the number is of another life.
            is_same_batch = past.after == batch and batch[1] != 0
            if is_same_batch and past.is_exact:
                self._sink.clear(past.adapter)
            elif is_same_batch:
                self._sink.lose(_OVERTAKEN)
            elif past.after[0] == batch[0]:  # so this is another life of the engine
                self._past.remove(past)
            else:
                self.redo_due |= replayed and past.after[0] > batch[0]

    def caught_up(self, last: BatchId | None, now: float) -> None:
        """Nothing is known to be missing after `last`, which is None if the engine has published nothing."""
        if not self.unsettled or (self._backlog_until is not None and now < self._backlog_until):
            return
        is_in_place = bool(self._past) and self._past[-1].after == last
        if self.hides_worker and not is_in_place:
            self._sink.lose(_OVERTAKEN)
        if last and not is_in_place and (self.hides_worker or not self._is_remembered):
            self._past = [PastReset(last, is_exact=False)]
        self.unsettled = self.hides_worker = False
        self._backlog_until, self.active = None, bool(self._past)
