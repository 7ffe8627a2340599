"""A consumer's copy of one worker's entries. It is shown only while it is known to be right.

A replica is either following or loading. Following, it applies each update in turn and checks itself
against each heartbeat. On a gap or a wrong digest it hides, and loads a snapshot page by page while it
keeps the updates that arrive meanwhile. To save memory it can also be shed: it is then empty, and goes by
heartbeats alone until there is room.
"""

from dataclasses import dataclass, field

from kvbus.base.terms import LIVE, State
from kvbus.bus.interfaces import Peer
from kvbus.consumer.block_index import BlockIndex
from kvbus.stream.codec import pack_digest
from kvbus.stream.messages import Description, Fetch, Heartbeat, Snapshot, Update

_DEFAULT_TIMEOUT = 3.0
_MOST_KEPT = 4 << 20  # entries in the updates that wait for a snapshot
_BYTES_TO_LOAD = 16
_MOST_RESERVED = 1 << 24  # entries to make room for on a page's word alone


@dataclass
class SnapshotFetch:
    since: int  # every update after this one is in `kept`, so no older snapshot will do
    kept: list[Update] = field(default_factory=list)
    kept_entries: int = 0
    snapshot: int | None = None  # the sequence number of the one in progress
    offset: int = 0
    ask_at: float | None = None  # None until the follower has scheduled it
    tries: int = 0

    @property
    def newest(self) -> int:
        return self.since + len(self.kept)


@dataclass
class MemoryBudget:
    """The memory that all of a consumer's replicas share, in bytes."""

    limit: int
    used: int = 0
    entry_bytes: int = _BYTES_TO_LOAD

    def fits(self, entries: int) -> bool:
        """With an eighth to spare, so that a worker at the edge is not loaded and shed by turns."""
        return self.used + entries * self.entry_bytes <= self.limit - self.limit // 8


class Replica:
    def __init__(
        self, index: BlockIndex, budget: MemoryBudget, fingerprint: str, peer: Peer, name: str, epoch: int
    ) -> None:
        self.peer, self.name, self.epoch = peer, name, epoch
        self.sequence = 0
        self.description: Description | None = None
        self.counters: dict[str, int] = {}
        self.load: SnapshotFetch | None = None
        self.rival: Peer | None = None  # another bridge that has used this name
        self.is_shed = False
        self.bytes = 0
        self.heard_at = 0.0
        self.loads, self.loaded_at = 0, 0.0  # in quick succession, and when the last began
        self.timeout = _DEFAULT_TIMEOUT
        self._index, self._budget, self._fingerprint = index, budget, fingerprint
        self._slot = index.open(name, 0)

    @property
    def state(self) -> State:
        description = self.description
        if description and description.fingerprint != self._fingerprint:
            return "wrong_secret"
        if self.is_shed:
            return "shed"
        return "syncing" if self.load or not description else description.state

    def update(self, update: Update) -> None:
        if self.is_shed:
            return
        if self.load:
            self._keep(self.load, update)
        elif update.sequence == self.sequence + 1:
            self._apply(update)
        elif update.sequence > self.sequence:
            self._keep(self._start_load(update.sequence - 1), update)

    def heartbeat(self, beat: Heartbeat) -> None:
        self.timeout = beat.timeout
        newest = self.load.newest if self.load else self.sequence
        if beat.sequence < newest:
            return
        self.is_shed = self.is_shed and not self._budget.fits(beat.count)
        if self.is_shed or (not self.load and beat.sequence == newest and self._agrees(beat)):
            pass
        elif beat.count == 0:  # there is nothing to load
            self._empty(0)
            self.load, self.sequence = None, beat.sequence
        elif not self.load or beat.sequence > newest:
            self._start_load(beat.sequence)
        self._describe(beat.description)
        self.counters = beat.counters

    def page(self, page: Snapshot) -> None:
        if not self.is_shed and page.sequence > (self.load.newest if self.load else self.sequence):
            self._start_load(page.sequence)  # even a stray page shows that updates are missing
        load = self.load
        if not load or page.sequence < load.since:
            return
        if page.offset == 0 and (load.snapshot is None or page.sequence > load.snapshot):
            self._empty(0)
            if not self._budget.fits(page.count):
                self.description = page.description
                self.shed()
                return
            self._empty(min(page.count, _MOST_RESERVED))
            load.snapshot, load.offset = page.sequence, 0
        if (page.sequence, page.offset) != (load.snapshot, load.offset):
            return
        self._write(page)
        load.offset += len(page.marks)
        if load.offset < page.count and page.marks:
            load.ask_at, load.tries = 0.0, 0
        elif self._agrees(page):
            self._finish(load, page)
        else:
            load.snapshot, load.offset = None, 0

    def request(self, load: SnapshotFetch) -> Fetch:
        return Fetch(
            self.name, self.epoch, load.since if load.snapshot is None else load.snapshot, load.offset
        )

    def doubt(self) -> None:
        """The consumer did not run for a while, so what it has, and what is queued for it, is stale."""
        if not self.is_shed:
            self._start_load(self.load.newest if self.load else self.sequence)

    def shed(self) -> None:
        self._empty(0)
        self.load, self.is_shed = None, True

    def close(self) -> None:
        self._index.close(self._slot)
        self._budget.used -= self.bytes
        self.bytes = 0

    def _write(self, entries: Update | Snapshot) -> None:
        self._index.apply(self._slot, entries.hashes, entries.marks)
        before, self.bytes = self.bytes, self._index.bytes(self._slot)
        self._budget.used += self.bytes - before

    def _apply(self, update: Update) -> None:
        if update.description and update.description.state != LIVE:
            self._index.hide(self._slot)
        self._write(update)
        self.sequence = update.sequence
        if update.description:
            self._describe(update.description)

    def _describe(self, description: Description) -> None:
        self.description = description
        if self.state == LIVE and not self.load:
            self._index.show(self._slot, description.block_size, description.lookahead, description.reserve)
        else:
            self._index.hide(self._slot)

    def _agrees(self, claim: Heartbeat | Snapshot) -> bool:
        index, slot = self._index, self._slot
        return (claim.count, claim.digest) == (index.count(slot), pack_digest(index.digest(slot)))

    def _empty(self, expected: int) -> None:
        self.close()
        self._slot = self._index.open(self.name, expected)

    def _start_load(self, since: int) -> SnapshotFetch:
        self._index.hide(self._slot)
        load = self.load = self.load or SnapshotFetch(since)
        load.since, load.kept, load.kept_entries = since, [], 0
        if load.snapshot is not None and load.snapshot < since:
            load.snapshot, load.offset = None, 0
        return load

    def _keep(self, load: SnapshotFetch, update: Update) -> None:
        if update.sequence <= load.newest:
            return
        if update.sequence > load.newest + 1 or load.kept_entries > _MOST_KEPT:
            self._start_load(update.sequence - 1)
        load.kept.append(update)
        load.kept_entries += len(update.marks) + 32  # an update costs something however small

    def _finish(self, load: SnapshotFetch, page: Snapshot) -> None:
        self.sequence, self.description = page.sequence, page.description
        for update in load.kept[page.sequence - load.since :]:
            self._apply(update)
        self.load = None
        self._describe(self.description)
