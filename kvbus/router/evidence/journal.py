"""Keeps each worker's recent updates, so that a wrong prediction can be checked for a race afterwards."""

from collections import deque
from collections.abc import Collection

from kvbus.stream.messages import Update

_MOST_BYTES = 64 << 20
_MOST_BYTES_FOR_ONE = 1 << 20
_UPDATE_BYTES = 400  # besides its entries


class Journal:
    """The follower's thread calls `add`, and one other thread calls the rest."""

    def __init__(self) -> None:
        # Each update is kept with the bytes of all the worker's updates up to it, which saves adding them up.
        self._updates: dict[str, deque[tuple[Update, int]]] = {}

    def add(self, update: Update) -> None:
        kept = self._updates.setdefault(update.worker, deque())
        before = kept[-1][1] if kept else 0
        kept.append((update, before + len(update.hashes) + len(update.marks) + _UPDATE_BYTES))

    def updates(self, worker: str, epoch: int) -> list[Update]:
        """Those that are kept, oldest first. Any that the bus lost are missing."""
        return [update for update, _ in list(self._updates.get(worker, ())) if update.epoch == epoch]

    def trim(self, workers: Collection[str]) -> None:
        """Forget the oldest updates beyond each worker's share of the room, and all those of other workers."""
        share = min(_MOST_BYTES // max(len(workers), 1), _MOST_BYTES_FOR_ONE)
        for worker, kept in list(self._updates.items()):
            if worker not in workers:
                del self._updates[worker]
                continue
            # The last one stays, so that `add` never meets a queue that is emptied under it.
            while len(kept) > 1 and kept[-1][1] - kept[0][1] > share:
                kept.popleft()
