"""Follows the bridges' stream, and keeps a replica of each worker's entries in the index.

The follower is a state machine with no I/O. One thread gives it each payload (`receive`), tells it when a
bridge disconnects (`gone`), and calls `tick` several times a second. Its only outputs are pings, bookings and
requests for snapshot pages, which it hands to the bridge's `Peer`.

A worker gets a replica with its first update or heartbeat. The replica belongs to the bridge that sent that
message, and to the message's epoch, which is one life of the worker's ledger in the bridge. A later epoch
from the same bridge replaces the replica with an empty one. Earlier epochs are ignored, and so is any other
bridge that uses the name. The replica is dropped when the bridge says goodbye, disconnects, or sends nothing
about the worker for longer than its heartbeat's timeout.

A replica is in one of three states (see replica.py). While it is following, it applies each update in order.
After a gap or a wrong digest it is fetching, and reads a snapshot page by page. When the index is out of
memory it is shed, and holds no entries until there is room. The follower decides when to request each page.
It backs off at random, and limits how many fetches run at once, so that a gap which hits every consumer does
not flood the bridge.

These invariants hold:

- Queries see a worker only while its replica is following, its bridge calls it live, and the two sides hash
  with the same secret. Its entries are then those that the bridge had published as of the replica's sequence
  number, unless they are damaged, which the next heartbeat's digest reveals.
- They are also no more than three seconds older than the engine's cache, beyond the wait for a heartbeat.
  bridge_clock.py explains how that is known. The times are optional in the stream, and a message with none is
  believed.
- When `receive` returns, the replicas together are within the memory budget. The largest are shed first.
- If `tick` has not run for two seconds, the follower is `stalled`, and `Index` gives no matches. The next
  tick hides every worker that has entries until it has a new snapshot, as the payloads that queued up are
  old.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from random import Random
from typing import NamedTuple

from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import LIVE, LONGEST_LAG, EngineLoad, State
from kvbus.base.throttle import FirstTimes, Throttle
from kvbus.bus.interfaces import Peer
from kvbus.consumer.block_index import BlockIndex, GpuIndex
from kvbus.consumer.bridge_clock import BridgeClock
from kvbus.consumer.pools import HeardPools
from kvbus.consumer.replica import MemoryBudget, Replica, Stamp, Watcher
from kvbus.native import _native
from kvbus.stream import codec
from kvbus.stream.messages import (
    Booked,
    Description,
    Goodbye,
    Heartbeat,
    Message,
    Ping,
    Pong,
    Pools,
    Snapshot,
    Update,
)
from kvbus.stream.proofs import Prover

log = logging.getLogger("kvbus")

_FETCHES_AT_ONCE = 8
_PAGE_TIMEOUT, _LONGEST_WAIT = 0.5, 8.0  # seconds, as are the next two
_FIRST_BACKOFF, _BACKOFF_RESETS_AFTER = 0.05, 30.0
MOST_WORKERS = 65_536
MAX_MEMORY = 8 << 30
_STALL_SECONDS = 2.0
_MOST_BOOKINGS = 8192


class KnownWorker(NamedTuple):
    """One worker as this consumer sees it."""

    description: Description
    state: State  # in this consumer, which may differ from the state in the description
    bridge: str  # the name of the bridge that publishes it
    counters: Mapping[str, int] = {}
    load: tuple[EngineLoad, float] | None = None  # as in `Replica`


class Follower:
    """Turns the stream into an index.

    Only one thread may drive it. Any thread may query `index`, and read `replicas`, `models_by_name`,
    `pools` and `emptied_bridges`.

    Args:
        canonical: The hash under this consumer's secret.
        clock: Gives steady time in seconds.
        random: Spreads out the requests for snapshots.
        max_memory: The bytes that an index in host memory may use.
        on_device: An index on a GPU, to use in place of one in host memory. It has its own memory limit.
        models: The models whose workers to follow, or None for all.
    """

    def __init__(
        self,
        canonical: CanonicalHash,
        clock: Callable[[], float],
        random: Random,
        max_memory: int = MAX_MEMORY,
        on_device: GpuIndex | None = None,
        models: frozenset[str] | None = None,
    ) -> None:
        self.models = models
        self.forked = False  # set in a child process, which lacks the thread that drives this follower
        self.abandoned = False  # set if that thread has died
        self.canonical = canonical
        self.index: BlockIndex = on_device or _native.Index(canonical.native)
        self.replicas: dict[str, Replica] = {}
        # Maps each name that a query may use to the models that it means. Two models can share an alias.
        self.models_by_name: dict[str, tuple[str, ...]] = {}
        # The names of the bridges that have said goodbye for their last worker, and are still connected.
        self.emptied_bridges: frozenset[str] = frozenset()
        self.pools = HeardPools()
        self.gone_workers: deque[str] = deque(maxlen=MOST_WORKERS)  # a router takes them out
        self.heard_bookings: deque[tuple[Booked, float]] = deque(
            maxlen=_MOST_BOOKINGS
        )  # a router takes them out
        self.call_soon: Callable[[Callable[[], None]], object] | None = None  # runs it on the driving thread
        self.on_update: Callable[[Update], None] | None = None  # a router's, called on the driving thread
        self._watcher: Watcher | None = None
        self._clock, self._random = clock, random
        self._fetching: dict[str, Replica] = {}  # oldest first
        self._clocks: dict[Peer, BridgeClock] = {}
        self._challenges: dict[Peer, bytes] = {}  # from each bridge's latest heartbeat
        self._prover = Prover(canonical.proof_key)
        self._warned: defaultdict[str, FirstTimes] = defaultdict(FirstTimes)  # by the kind of warning
        self._lag_warnings = Throttle()
        self._budget = (
            MemoryBudget(on_device.table_budget, entry_bytes=on_device.entry_bytes)
            if on_device
            else MemoryBudget(max_memory)
        )
        self._ticked_at: float | None = None

    @property
    def stalled(self) -> bool:
        """Whether the driving thread has stopped ticking, so that the index may be out of date."""
        return self._ticked_at is not None and self._clock() - self._ticked_at > _STALL_SECONDS

    @property
    def watcher(self) -> Watcher | None:
        """It is told all that the replicas apply once it is set. Any thread may set it."""
        return self._watcher

    @watcher.setter
    def watcher(self, watcher: Watcher) -> None:
        self._watcher = watcher
        for replica in list(self.replicas.values()):
            replica.watcher = watcher

    def state_of(self, replica: Replica) -> State:
        """The replica's state, allowing for a stall of this follower. Safe from any thread."""
        state = replica.state
        return "syncing" if state == LIVE and self.stalled else state

    def description(self, worker: str) -> Description | None:
        """What the worker's bridge last said of it, if anything. Safe from any thread."""
        replica = self.replicas.get(worker)
        return replica.description if replica else None

    def known_workers(self) -> dict[str, KnownWorker]:
        """Every worker that has been described, by name. Safe from any thread."""
        return {
            replica.name: KnownWorker(
                description, self.state_of(replica), replica.peer.name, replica.counters, replica.load
            )
            for replica in list(self.replicas.values())
            if (description := replica.description)
        }

    def send_bookings(self, router: int, loads: Mapping[str, Sequence[object]]) -> None:
        """Have each worker's bridge publish the figures of a `Booked`. Safe from any thread. They may be lost."""
        self.send_reports(Booked, {name: (router, *figures) for name, figures in loads.items()})

    def send_reports(self, kind: Callable[..., Message], fields: Mapping[str, Sequence[object]]) -> None:
        """Send each named worker's bridge a message, with proof of the secret. Safe from any thread. They may be lost.

        `fields` has those of each message that follow `worker`, `epoch` and `sequence`.
        """

        def send() -> None:
            for name, rest in fields.items():
                # Until a bridge's first heartbeat, nothing could be proven to it.
                if (replica := self.replicas.get(name)) and replica.peer in self._challenges:
                    report = kind(name, replica.epoch, replica.sequence, *rest)
                    replica.peer.ask(self._prover.encode(report, self._challenges[replica.peer]))

        if call_soon := self.call_soon:
            with suppress(RuntimeError):  # that thread is starting again
                call_soon(send)

    def receive(self, peer: Peer, payload: bytes) -> None:
        """Apply one payload from a bridge. One that cannot be read is skipped, with a warning."""
        try:
            messages = codec.decode(payload)
        except codec.UnreadableError as error:
            self.warn_once("unreadable", f"ignoring {peer.name}: {error}")
            return
        try:
            self._receive_messages(peer, messages)
        except (
            Exception
        ):  # such as a MemoryError. Some of the messages were not applied, so nothing is known.
            self.gone(peer)
            raise

    def _receive_messages(self, peer: Peer, messages: list[Message]) -> None:
        now = self._clock()
        names_changed = False
        for message in messages:
            if isinstance(message, Pong):
                self._take_pong(peer, message, now)
            elif isinstance(message, Booked):
                self.heard_bookings.append((message, now))
            elif isinstance(message, Pools):
                self.pools.take(peer.name, message.pools, now)
            elif replica := self._replica_for(peer, message):
                replica.heard_at = now
                if isinstance(message, Heartbeat):
                    self._challenges[peer] = message.challenge
                elif isinstance(message, Update) and (on_update := self.on_update):
                    on_update(message)
                self._take_stamp(replica, message, now)
                names_changed |= self._deliver(replica, message)
        if names_changed:
            self._rebuild_model_names()
        if self._budget.used > self._budget.limit:
            self._shed_largest()
        if self._fetching:
            self._request_pages(now)

    def gone(self, peer: Peer) -> None:
        """Drop the workers of a bridge that has disconnected."""
        self._drop([replica for replica in self.replicas.values() if replica.peer is peer])
        self._clocks.pop(peer, None)
        self._challenges.pop(peer, None)
        self.emptied_bridges -= {peer.name}

    def close(self) -> None:
        self._drop(list(self.replicas.values()))
        self._clocks = {}
        self._challenges = {}
        self.emptied_bridges = frozenset()

    def tick(self) -> None:
        """Recover from a stall, drop workers that have timed out, and request the pages that are due."""
        now = self._clock()
        if self.stalled:
            for replica in self.replicas.values():
                replica.mark_stale()
                replica.heard_at = now  # this process paused, so the bridge must not time out
                self._note_fetch_state(replica)
        self._ticked_at = now
        self._drop([each for each in self.replicas.values() if now - each.heard_at > each.timeout])
        for replica in self.replicas.values():
            if clock := self._clocks.get(replica.peer):
                replica.check_age(clock, now)
        self._request_pages(now)

    def waiting_for(self) -> str | None:
        """Return why the known workers cannot be queried yet, or None if they can."""
        if self.replicas and all(replica.state == "wrong_secret" for replica in self.replicas.values()):
            return "the bridge hashes with another secret; pass the same one as secret="
        if silent := next((peer for peer, clock in self._clocks.items() if not clock.is_known), None):
            return f"{silent.name} has not answered a ping"
        return f"the snapshot of {next(iter(self._fetching))} has not arrived" if self._fetching else None

    def warn_once(self, kind: str, text: str, detail: Callable[[], str] | None = None) -> None:
        """Log `text` unless it has been logged before, or many of its kind have been in the last minute.

        `detail` is called only if it is logged.
        """
        if self._warned[kind].allows(text, self._clock()):
            log.warning("%s", f"{text}; {detail()}" if detail else text)

    def _replica_for(self, peer: Peer, message: Message) -> Replica | None:
        """Return the replica that this message is for, creating it if need be, or None to ignore it."""
        replica = self.replicas.get(message.worker)
        if replica and replica.peer is not peer:
            if replica.epoch != message.epoch:  # the same epoch means one bridge, reached by two addresses
                replica.conflicting_peer = peer
            return None
        # The first bridge is still publishing, so the other one is not just its restarted successor.
        if replica and replica.conflicting_peer:
            self.warn_once(
                "conflict",
                f"{replica.conflicting_peer.name} also publishes a worker named {message.worker!r}, "
                f"and is ignored while {peer.name} does; give each worker its own name",
            )
            replica.conflicting_peer = None
        if replica and replica.epoch >= message.epoch:
            return replica if replica.epoch == message.epoch else None
        # A late snapshot page must not bring back a worker that was dropped. But for a known worker, a page
        # of a later epoch does show that the replica's epoch is over.
        if not isinstance(message, Update | Heartbeat | Snapshot) or (
            isinstance(message, Snapshot) and not replica
        ):
            return None
        if self.models and message.description and message.description.model not in self.models:
            return None  # a bridge greets with all its workers, whatever models were subscribed to
        if replica:
            replica.close()
        elif len(self.replicas) >= MOST_WORKERS:
            self.warn_once(
                "workers",
                f"the index is at its limit of {MOST_WORKERS} workers, and ignores any more; "
                "follow fewer bridges or models",
            )
            return None
        replica = Replica(
            self.index,
            self._budget,
            self.canonical.fingerprint,
            peer,
            message.worker,
            message.epoch,
        )
        self.replicas[replica.name] = replica
        replica.watcher = self._watcher  # only now, or the setter could pass this replica by
        self.emptied_bridges -= {peer.name}
        return replica

    def _take_stamp(self, replica: Replica, message: Message, now: float) -> None:
        if not isinstance(message, Update | Heartbeat | Snapshot) or message.sent is None:
            return
        peer = replica.peer
        if not (clock := self._clocks.get(peer)):
            clock = self._clocks[peer] = BridgeClock(relayed=peer.relayed)
        if not isinstance(message, Snapshot):
            clock.observe(message.sent, now)
        elif replica.stamp and message.sent <= replica.stamp.sent:  # a snapshot is kept for a while
            return
        replica.stamp = Stamp(message.sent, message.lag, now)
        replica.check_age(clock, now)
        if (nonce := clock.next_ping(now, self._random)) is not None:
            peer.ask(codec.encode_one(Ping(replica.name, replica.epoch, replica.sequence, nonce)))

    def _take_pong(self, peer: Peer, pong: Pong, now: float) -> None:
        if not (clock := self._clocks.get(peer)):
            return
        clock.pong(pong.nonce, pong.sent)
        for replica in self.replicas.values():
            if replica.peer is peer:
                replica.check_age(clock, now)
                # Only now is it clear that the bus is to blame, and not a clock.
                stamp = replica.stamp
                is_late = stamp and clock.is_known and clock.age(stamp.sent, stamp.arrived) > LONGEST_LAG
                if is_late and self._lag_warnings.allows(peer.name, now):
                    log.warning(
                        "the stream from %s arrives over %.0f seconds late, so its workers match nothing until "
                        "it catches up; check the link to the bus, and this process's CPU",
                        peer.name,
                        LONGEST_LAG,
                    )

    def _deliver(self, replica: Replica, message: Message) -> bool:
        """Pass the message to its replica, and return whether the worker's model or aliases changed."""
        before = replica.description
        if isinstance(message, Update):
            replica.update(message)
        elif isinstance(message, Heartbeat):
            replica.heartbeat(message)
        elif isinstance(message, Snapshot):
            replica.page(message)
        elif isinstance(message, Goodbye):
            self._drop([replica])
            if message.gone:
                self.gone_workers.append(replica.name)
            # Through a server, a bridge that has stopped would look the same.
            peer = replica.peer
            if not (peer.relayed or any(each.peer is peer for each in self.replicas.values())):
                self.emptied_bridges |= {peer.name}
            return False

        self._note_fetch_state(replica)
        after = replica.description
        if after is before or after is None:
            return False
        if replica.state == "wrong_secret":
            self.warn_once(
                "secret",
                f"{replica.peer.name} hashes with another secret, so its workers never match; "
                "give the bridge and this consumer the same secret",
            )
        return before is None or (before.model, before.aliases) != (after.model, after.aliases)

    def _note_fetch_state(self, replica: Replica) -> None:
        if replica.fetch:
            self._fetching[replica.name] = replica
            return
        self._fetching.pop(replica.name, None)
        if replica.is_shed:
            self.warn_once(
                "memory",
                f"the index is at its max_memory, so {replica.name} matches nothing until there is room; "
                "raise the limit, or follow fewer models",
            )

    def _shed_largest(self) -> None:
        while self._budget.used > self._budget.limit:
            largest = max(self.replicas.values(), key=lambda replica: replica.bytes)
            largest.shed()
            self._note_fetch_state(largest)

    def _backoff(self, replica: Replica, now: float) -> float:
        """Record the start of a fetch, and return how long to wait before its first request.

        A gap hits every consumer at once and may recur, so the wait is random, and grows with each fetch that
        soon follows another. Only a new worker's first fetch starts at once.
        """
        replica.recent_fetches = (
            replica.recent_fetches + 1 if now - replica.last_fetch_at < _BACKOFF_RESETS_AFTER else 1
        )
        replica.last_fetch_at = now
        if replica.recent_fetches == 1 and not replica.sequence:
            return 0.0
        return self._random.uniform(
            0, min(_FIRST_BACKOFF * 2 ** min(replica.recent_fetches, 8), _LONGEST_WAIT / 4)
        )

    def _request_pages(self, now: float) -> None:
        # A fetch that has had to retry gives up its slot, so that a dead bridge cannot block the others.
        slots = _FETCHES_AT_ONCE
        for replica in list(self._fetching.values()):
            fetch = replica.fetch
            if not fetch or not slots:
                break
            if fetch.request_at is None:
                fetch.request_at = now + self._backoff(replica, now)
            if now >= fetch.request_at:
                wait = min(_PAGE_TIMEOUT * 2 ** min(fetch.tries, 8), _LONGEST_WAIT)
                fetch.request_at = now + wait * self._random.uniform(1, 1.5)
                fetch.tries += 1
                replica.peer.ask(codec.encode_one(replica.request(fetch)))
            slots -= fetch.tries <= 1

    def _drop(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            del self.replicas[replica.name]
            self._fetching.pop(replica.name, None)
            replica.close()
        if replicas:
            self._rebuild_model_names()
            # A direct connection may have a queue by now, so its clock could not be set afresh.
            peers = {replica.peer for replica in self.replicas.values()}
            self._clocks = {
                peer: clock for peer, clock in self._clocks.items() if peer in peers or not peer.relayed
            }

    def _rebuild_model_names(self) -> None:
        models_by_name: dict[str, dict[str, None]] = {}
        for replica in self.replicas.values():
            if description := replica.description:
                for name in (description.model, *description.aliases):
                    models_by_name.setdefault(name, {})[description.model] = None
        self.models_by_name = {name: tuple(models) for name, models in models_by_name.items()}
