"""A bridge's side of the stream: updates, heartbeats and snapshots for all its workers."""

import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import CanonicalHash
from kvbus.bridge.events.ledger_queue import Threads
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.resets import SavedResets
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.stream import codec
from kvbus.stream.messages import Booked, Fetch, Heartbeat, Message, Ping, Pong, Pool, Pools, Snapshot

log = logging.getLogger("kvbus")

_SNAPSHOTS_KEPT = 4  # for each worker, so that consumers that arrive apart do not evict each other's
_SNAPSHOT_IDLE = 5.0  # seconds for which a snapshot is kept after its last use
_SHORTEST_TIMEOUT = 3.0  # seconds for which consumers wait for a heartbeat, at least


@dataclass
class _SavedSnapshot:
    """A worker's entries at one sequence number, kept while consumers fetch them page by page."""

    heartbeat: Heartbeat
    hashes: bytes
    marks: bytes
    used_at: float = 0.0


class Publisher:
    """Owns a bridge's workers, and encodes everything that consumers are told about them. It does no I/O.

    `send` is given a model's name and a payload to publish. `on_change` is called when there is something
    to `flush`, and a reader calls `flush_now` to have that done at once. Throughout, `largest` is the size of payload
    to aim for, in bytes. With `threads`, long passes over a ledger do not hold up the caller. `challenge` gives what
    a request's proof must sign just now.
    """

    def __init__(
        self,
        canonical: CanonicalHash,
        *,
        first_epoch: int,
        heartbeat: float,
        clock: Callable[[], float],
        send: Callable[[str, bytes], None],
        on_change: Callable[[], None] = lambda: None,
        flush_now: Callable[[], None] = lambda: None,
        threads: Threads | None = None,
        challenge: Callable[[], bytes] = bytes,
    ) -> None:
        self.workers: dict[str, BridgeWorker] = {}
        self.fingerprint = canonical.fingerprint
        self.past_resets: dict[str, SavedResets] = {}  # of closed feeds, in case they are opened again
        self.past_drains: set[str] = set()  # likewise, the names of their drained workers
        self.clock = clock
        self.flush_now = flush_now
        self.timeout = max(3 * heartbeat, _SHORTEST_TIMEOUT)
        self._threads = threads
        self._challenge = challenge
        self._canonical = canonical
        self._send = send
        self._on_change = on_change
        self._epochs = itertools.count(first_epoch)
        self._changed: dict[BridgeWorker, None] = {}
        self._goodbyes: list[tuple[str, Message]] = []
        self._snapshots: dict[str, list[_SavedSnapshot]] = {}
        self._pools: list[Pools] = []  # one message, once the bridge has had a pool

    def add(self, profile: Profile, identity: RankIdentity) -> BridgeWorker:
        worker = BridgeWorker(
            profile,
            identity,
            self._canonical,
            new_epoch=self._epochs.__next__,
            clock=self.clock,
            threads=self._threads,
            on_change=self.changed,
        )
        return self._register(worker)

    def rename(self, worker: BridgeWorker, identity: RankIdentity) -> None:
        """Publish a worker under another name."""
        worker.queue.finish()
        self.remove(worker)
        worker.identity = identity
        worker.begin_epoch()
        self._register(worker)

    def remove(self, worker: BridgeWorker, *, is_gone: bool = False) -> None:
        if self.workers.get(worker.identity.name) is worker:
            del self.workers[worker.identity.name]
            self._changed.pop(worker, None)
            self._snapshots.pop(worker.identity.name, None)
            self._goodbyes.append((worker.profile.model, worker.goodbye(is_gone=is_gone)))
            self._on_change()

    def changed(self, worker: BridgeWorker) -> None:
        """Include this worker in the next `flush`."""
        if worker not in self._changed and self.workers.get(worker.identity.name) is worker:
            self._changed[worker] = None
            self._on_change()

    def set_pools(self, pools: list[Pool]) -> None:
        """They go out with the heartbeats."""
        if pools or self._pools:
            self._pools = [Pools(worker="", epoch=0, sequence=0, pools=pools)]

    def flush(self, largest: int) -> None:
        """Publish what has changed, in payloads of about `largest` bytes."""
        messages, self._goodbyes = self._goodbyes, []
        changed, self._changed = self._changed, {}
        for worker in changed:
            messages += [(worker.profile.model, update) for update in worker.updates(_entries_in(largest))]
        self._publish(messages, largest)

    def send_heartbeats(self, largest: int) -> None:
        """Publish every worker's heartbeat, and drop the snapshots that are no longer being fetched."""
        self.flush(largest)
        self._publish(((w.profile.model, self.heartbeat_of(w)) for w in self.workers.values()), largest)
        self._publish((("", message) for message in self._pools), largest)
        oldest = self.clock() - _SNAPSHOT_IDLE
        for kept in self._snapshots.values():
            kept[:] = [snapshot for snapshot in kept if snapshot.used_at > oldest]

    def greet(self, largest: int) -> list[bytes]:
        """The payloads for a consumer that has just connected: a heartbeat of each worker."""
        self.flush(largest)
        return list(codec.encode([*self._pools, *map(self.heartbeat_of, self.workers.values())], largest))

    def heartbeat_of(self, worker: BridgeWorker) -> Heartbeat:
        heartbeat = worker.heartbeat(self.timeout)
        heartbeat.challenge = self._challenge()
        return heartbeat

    def answer(self, asked: Message, largest: int, reply: Callable[[bytes], None]) -> None:
        """Answer a consumer's ping or its request for a page of a snapshot, or pass on its bookings.

        Any other message gets no answer. The page of a large ledger is sent later.
        """
        match asked:
            case Ping():
                pong = Pong(asked.worker, asked.epoch, asked.sequence, asked.nonce, self.clock())
                reply(codec.encode_one(pong))
            case Fetch() if worker := self.workers.get(asked.worker):
                self._send_page(worker, asked, largest, reply)
            case Booked() if worker := self.workers.get(asked.worker):
                self._send(worker.profile.model, codec.encode_one(asked))

    def _send_page(
        self, worker: BridgeWorker, fetch: Fetch, largest: int, reply: Callable[[bytes], None]
    ) -> None:
        """Go on with the snapshot that a consumer is part way through, or else start on a recent one."""
        self.changed(worker)  # a waiting step may have changed its ledger
        self.flush(largest)
        kept = self._snapshots.setdefault(fetch.worker, [])
        kept[:] = [snapshot for snapshot in kept if snapshot.heartbeat.epoch == worker.stream.epoch]
        for snapshot in kept:
            if fetch.offset and snapshot.heartbeat.sequence == fetch.sequence:
                reply(self._page(snapshot, fetch.offset, largest))
                return
        if kept and kept[-1].heartbeat.sequence >= min(fetch.sequence, worker.stream.sequence):
            reply(self._page(kept[-1], 0, largest))
            return
        heartbeat = worker.heartbeat(self.timeout)

        def keep(hashes: bytes, marks: bytes) -> None:
            log.debug("%s: took a snapshot of %d entries for a consumer", fetch.worker, heartbeat.count)
            if len(kept) == _SNAPSHOTS_KEPT:
                kept.remove(min(kept, key=lambda snapshot: snapshot.used_at))
            kept.append(_SavedSnapshot(heartbeat, hashes, marks))
            reply(self._page(kept[-1], 0, largest))

        worker.snapshot(keep)  # if the ledger is busy, the consumer will ask again

    def _page(self, snapshot: _SavedSnapshot, start: int, largest: int) -> bytes:
        snapshot.used_at = self.clock()
        head = snapshot.heartbeat
        stop = start + _entries_in(largest)
        page = Snapshot(
            worker=head.worker,
            epoch=head.epoch,
            sequence=head.sequence,
            count=head.count,
            digest=head.digest,
            description=head.description,
            offset=start,
            hashes=snapshot.hashes[8 * start : 8 * stop],
            marks=snapshot.marks[start:stop],
            sent=head.sent,
            lag=head.lag,
        )
        return codec.encode_one(page)

    def _register(self, worker: BridgeWorker) -> BridgeWorker:
        if self.workers.setdefault(worker.identity.name, worker) is not worker:
            raise KvbusError(f"the name {worker.identity.name!r} is taken; give each worker its own `name`")
        self.changed(worker)
        return worker

    def _publish(self, messages: Iterable[tuple[str, Message]], largest: int) -> None:
        by_model: dict[str, list[Message]] = {}
        for model, message in messages:
            by_model.setdefault(model, []).append(message)
        for model, batch in by_model.items():
            for payload in codec.encode(batch, largest):
                self._send(model, payload)


def _entries_in(largest: int) -> int:
    return max(largest // codec.ENTRY_BYTES, 1)
