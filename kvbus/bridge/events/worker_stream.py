"""Numbers one worker's updates, and remembers what consumers have been told of it."""

import logging
from collections.abc import Callable

from kvbus.base.terms import LIVE
from kvbus.stream.messages import Description, Update

log = logging.getLogger("kvbus")


class WorkerStream:
    """Updates are numbered within an epoch, and a new epoch tells consumers to discard what they had.

    Attributes:
        published: The count and the digest of the entries, as of `sequence`.
        description: The last one that was sent in this epoch.
    """

    def __init__(self, new_epoch: Callable[[], int], clock: Callable[[], float]) -> None:
        self._new_epoch = new_epoch
        self._clock = clock

    def begin_epoch(self, count: int, digest: int) -> None:
        self.epoch = self._new_epoch()
        self.published = count, digest
        # Consumers apply update 1 to an empty set. If the ledger already has entries, skip that number, so
        # that they see a gap and fetch a snapshot.
        self.sequence = int(count > 0)
        self.description: Description | None = None

    def updates(
        self,
        name: str,
        hashes: bytes,
        marks: bytes,
        description: Description,
        *,
        lag: float,
        most_entries: int,
    ) -> list[Update]:
        """The updates that carry these changed entries, and the description if that has changed."""
        changed = description is not self.description and description != self.description
        if changed:
            _log_change(name, self.description, description)
            self.description = description
        updates = []
        now = self._clock()
        for start in range(0, len(marks) or changed, most_entries):
            self.sequence += 1
            stop = start + most_entries
            page = hashes[8 * start : 8 * stop], marks[start:stop]
            updates.append(Update(name, self.epoch, self.sequence, *page, sent=now, lag=lag))
        if changed:
            # A consumer must stop matching before the first entry changes, and start only after the last.
            updates[-1 if description.state == LIVE else 0].description = description
        return updates


def _log_change(name: str, old: Description | None, new: Description) -> None:
    if old and (old.state, old.reasons) == (new.state, new.reasons):
        return
    if new.state != LIVE:
        log.info("%s: %s", name, new.state)
    else:
        why = f" ({'; '.join(new.reasons)})" if new.reasons else ""
        log.info("%s: live, %s%s", name, new.accuracy, why)
