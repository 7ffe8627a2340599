"""A consumer's copy of one worker's entries. Queries see it only while it is believed to be right.

A replica is in one of three states:

- Following. It applies each update in order, and checks its count and digest against each heartbeat.
- Fetching, after a gap in the sequence numbers or a failed check. It is hidden from queries while it reads a
  snapshot page by page. It buffers the updates that arrive meanwhile, and applies them after the last page.
- Shed, to stay within the memory budget. It has no entries and ignores updates. When a heartbeat shows that
  the worker would fit again, it starts fetching.

A replica that is following is still hidden while it is behind, which means that its messages are too old.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvbus.base.terms import LIVE, EngineLoad, State, is_behind
from kvbus.bus.interfaces import Peer
from kvbus.consumer.block_index import BlockIndex
from kvbus.consumer.bridge_clock import BridgeClock
from kvbus.stream.codec import pack_digest
from kvbus.stream.messages import Description, Fetch, Heartbeat, Snapshot, Update

_DEFAULT_TIMEOUT = 3.0
_MOST_BUFFERED = 4 << 20  # entries in the updates that wait for a snapshot
_HOST_ENTRY_BYTES = 16
_MOST_RESERVED = 1 << 24  # the most entries to allocate for before they have arrived


class Stamp(NamedTuple):
    """The times of a worker's latest message, in seconds."""

    sent: float  # by the bridge's clock
    lag: float  # of the bridge behind the engine
    arrived: float  # by the consumer's clock


@dataclass
class SnapshotFetch:
    """The progress of reading one worker's snapshot, and the updates that have arrived meanwhile."""

    since: int  # every update after this one is in `buffered`, so no older snapshot will do
    buffered: list[Update] = field(default_factory=list)
    buffered_entries: int = 0
    snapshot: int | None = None  # the sequence number of the snapshot that is being read
    offset: int = 0  # the entries of that snapshot that have arrived
    request_at: float | None = None  # when to request the next page; None until the follower decides
    tries: int = 0  # requests sent for that page

    @property
    def newest(self) -> int:
        """The sequence number of the last buffered update, or `since` if there is none."""
        return self.since + len(self.buffered)


@dataclass
class MemoryBudget:
    """The memory that all of a consumer's replicas share, in bytes."""

    limit: int
    used: int = 0
    entry_bytes: int = _HOST_ENTRY_BYTES

    def fits(self, entries: int) -> bool:
        """Whether this many more entries would leave an eighth of the limit free.

        Without that margin, a worker that barely fits would be fetched and shed over and over.
        """
        return self.used + entries * self.entry_bytes <= self.limit - self.limit // 8


class Watcher(Protocol):
    """Is told what the replicas apply, in order and with no gaps, on the thread that drives them."""

    def take(self, message: Update | Snapshot | Heartbeat) -> None: ...

    def forget(self, worker: str) -> None:
        """The worker's entries were dropped, because it has left, or a snapshot or a new epoch will replace them."""


class Replica:
    """One worker's entries in one epoch, kept in a table of the shared index."""

    def __init__(
        self,
        index: BlockIndex,
        budget: MemoryBudget,
        fingerprint: str,
        peer: Peer,
        name: str,
        epoch: int,
    ) -> None:
        self.watcher: Watcher | None = None
        self.peer, self.name, self.epoch = peer, name, epoch
        self.sequence = 0
        self.description: Description | None = None
        self.counters: dict[str, int] = {}
        self.load: tuple[EngineLoad, float] | None = None  # and when it was true, by the consumer's clock
        self.fetch: SnapshotFetch | None = None  # set while the replica is fetching
        self.conflicting_peer: Peer | None = None  # another bridge that has used this name
        self.is_shed = self.is_behind = False
        self.stamp: Stamp | None = None  # None if the bridge is too old to send the time
        self.bytes = 0
        self.heard_at = 0.0
        self.recent_fetches, self.last_fetch_at = 0, 0.0  # the follower's back-off grows with these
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
        return (
            "syncing"
            if self.fetch or not description or (self.is_behind and description.state == LIVE)
            else description.state
        )

    def check_age(self, clock: BridgeClock, now: float) -> None:
        """Hide the worker while its entries are too old, counting from the engine, and show it afterwards."""
        if not self.stamp:
            return
        sent, lag, arrived = self.stamp
        # No news is due until the next heartbeat, so the time until then does not count.
        age = lag + clock.age(sent, max(arrived, now - self.timeout / 3))
        if self.is_behind != is_behind(age, was_behind=self.is_behind):
            self.is_behind = not self.is_behind
            if self.description:
                self._set_description(self.description)

    def update(self, update: Update) -> None:
        if self.is_shed:
            return
        if self.fetch:
            self._buffer(self.fetch, update)
        elif update.sequence == self.sequence + 1:
            self._apply(update)
        elif update.sequence > self.sequence:
            self._buffer(self._start_fetch(update.sequence - 1), update)

    def heartbeat(self, beat: Heartbeat) -> None:
        self.timeout = beat.timeout
        newest = self.fetch.newest if self.fetch else self.sequence
        if beat.sequence < newest:
            return
        self.is_shed = self.is_shed and not self._budget.fits(beat.count)
        if self.is_shed or (not self.fetch and beat.sequence == newest and self._digest_matches(beat)):
            pass
        elif beat.count == 0:  # an empty worker needs no snapshot
            self._reset_table(0)
            self.fetch, self.sequence = None, beat.sequence
        elif not self.fetch or beat.sequence > newest:
            self._start_fetch(beat.sequence)
        self._set_description(beat.description)
        self.counters = beat.counters
        if self.watcher:
            self.watcher.take(beat)
        # The time on the bus is left out. A worker whose messages are slow is hidden anyway.
        age = max((beat.sent or 0.0) - beat.load_at, 0.0)
        self.load = (beat.load, self.heard_at - age) if beat.load else None

    def page(self, page: Snapshot) -> None:
        """Take one page of a snapshot. A page that is not the next one expected adds no entries."""
        if not self.is_shed and page.sequence > (self.fetch.newest if self.fetch else self.sequence):
            self._start_fetch(page.sequence)  # even a stray page shows that updates are missing
        fetch = self.fetch
        if not fetch or page.sequence < fetch.since:
            return
        if page.offset == 0 and (fetch.snapshot is None or page.sequence > fetch.snapshot):
            self._reset_table(0)
            if not self._budget.fits(page.count):
                self.description = page.description
                self.shed()
                return
            self._reset_table(min(page.count, _MOST_RESERVED))
            fetch.snapshot, fetch.offset = page.sequence, 0
        if (page.sequence, page.offset) != (fetch.snapshot, fetch.offset):
            return
        self._write(page)
        fetch.offset += len(page.marks)
        if fetch.offset < page.count and page.marks:
            fetch.request_at, fetch.tries = 0.0, 0
        elif self._digest_matches(page):
            self._finish_fetch(fetch, page)
        else:
            fetch.snapshot, fetch.offset = None, 0

    def request(self, fetch: SnapshotFetch) -> Fetch:
        """Return the message that asks the bridge for the next page."""
        return Fetch(
            self.name, self.epoch, fetch.since if fetch.snapshot is None else fetch.snapshot, fetch.offset
        )

    def mark_stale(self) -> None:
        """Fetch a new snapshot. The consumer paused, so its entries and its queued payloads are old."""
        if not self.is_shed:
            self._start_fetch(self.fetch.newest if self.fetch else self.sequence)

    def shed(self) -> None:
        """Free the worker's entries. It matches nothing until it has been fetched again."""
        self._reset_table(0)
        self.fetch, self.is_shed = None, True

    def close(self) -> None:
        self._index.close(self._slot)
        self._budget.used -= self.bytes
        self.bytes = 0
        if self.watcher:
            self.watcher.forget(self.name)

    def _write(self, entries: Update | Snapshot) -> None:
        self._index.apply(self._slot, entries.hashes, entries.marks)
        before, self.bytes = self.bytes, self._index.bytes(self._slot)
        self._budget.used += self.bytes - before
        if self.watcher:
            self.watcher.take(entries)

    def _apply(self, update: Update) -> None:
        if update.description and update.description.state != LIVE:
            self._index.hide(self._slot)
        self._write(update)
        self.sequence = update.sequence
        if update.description:
            self._set_description(update.description)

    def _set_description(self, description: Description) -> None:
        self.description = description
        if self.state == LIVE and not self.fetch:
            sizes = description.block_size, description.lookahead, description.reserve
            self._index.show(self._slot, *sizes, description.whole_prompts)
        else:
            self._index.hide(self._slot)

    def _digest_matches(self, claim: Heartbeat | Snapshot) -> bool:
        index, slot = self._index, self._slot
        return (claim.count, claim.digest) == (index.count(slot), pack_digest(index.digest(slot)))

    def _reset_table(self, expected: int) -> None:
        self.close()
        self._slot = self._index.open(self.name, expected)

    def _start_fetch(self, since: int) -> SnapshotFetch:
        self._index.hide(self._slot)
        fetch = self.fetch = self.fetch or SnapshotFetch(since)
        fetch.since, fetch.buffered, fetch.buffered_entries = since, [], 0
        if fetch.snapshot is not None and fetch.snapshot < since:
            fetch.snapshot, fetch.offset = None, 0
        return fetch

    def _buffer(self, fetch: SnapshotFetch, update: Update) -> None:
        if update.sequence <= fetch.newest:
            return
        if update.sequence > fetch.newest + 1 or fetch.buffered_entries > _MOST_BUFFERED:
            self._start_fetch(update.sequence - 1)
        fetch.buffered.append(update)
        fetch.buffered_entries += len(update.marks) + 32  # even an empty update takes memory

    def _finish_fetch(self, fetch: SnapshotFetch, page: Snapshot) -> None:
        self.sequence, self.description = page.sequence, page.description
        for update in fetch.buffered[page.sequence - fetch.since :]:
            self._apply(update)
        self.fetch = None
        self._set_description(self.description)
