"""Follows the stream: which workers there are, whose word counts for each, and when to ask for a page."""

import logging
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import State
from kvbus.bus.interfaces import Peer
from kvbus.consumer.block_index import BlockIndex, GpuIndex
from kvbus.consumer.replica import MemoryBudget, Replica
from kvbus.native import _native
from kvbus.stream import codec
from kvbus.stream.messages import Description, Goodbye, Heartbeat, Message, Snapshot, Update

log = logging.getLogger("kvbus")

_LOADS_AT_ONCE = 8
_PAGE_TIMEOUT, _LONGEST_WAIT = 0.5, 8.0
_FIRST_BACKOFF, _CALM = 0.05, 30.0
_MOST_WARNINGS = 1024
MOST_WORKERS = 65_536
MAX_MEMORY = 8 << 30
STALL = 2.0  # seconds without a tick, after which nothing is claimed


class KnownWorker(NamedTuple):
    description: Description
    state: State  # in this consumer, which may differ from the state in the description
    bridge: str  # the name of the bridge that publishes it


class Follower:
    """Driven by one thread. Others may read `replicas` and `scopes`, and query `index`."""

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
        self.canonical = canonical
        self.index: BlockIndex = on_device or _native.Index(canonical.native)
        self.replicas: dict[str, Replica] = {}
        self.scopes: dict[str, tuple[str, ...]] = {}  # a model's name or alias, to the scopes that it means
        self._clock, self._random = clock, random
        self._loading: dict[str, Replica] = {}  # oldest first
        self._warned: set[str] = set()
        self._budget = (
            MemoryBudget(on_device.room, entry_bytes=on_device.entry_bytes)
            if on_device
            else MemoryBudget(max_memory)
        )
        self._ticked_at: float | None = None

    @property
    def stalled(self) -> bool:
        return self._ticked_at is not None and self._clock() - self._ticked_at > STALL

    def description(self, worker: str) -> Description | None:
        """What the worker's bridge last said of it, if anything. Safe from any thread."""
        replica = self.replicas.get(worker)
        return replica.description if replica else None

    def known_workers(self) -> dict[str, KnownWorker]:
        """Every worker that has been described, by name. Safe from any thread."""
        return {
            replica.name: KnownWorker(description, replica.state, replica.peer.name)
            for replica in list(self.replicas.values())
            if (description := replica.description)
        }

    def receive(self, peer: Peer, payload: bytes) -> None:
        try:
            messages = codec.decode(payload)
        except codec.UnreadableError as error:
            self.warn_once(f"ignoring {peer.name}: {error}")
            return
        now = self._clock()
        renamed = False
        for message in messages:
            if replica := self._replica_for(peer, message):
                replica.heard_at = now
                renamed |= self._deliver(replica, message)
        if renamed:
            self._list_scopes()
        if self._budget.used > self._budget.limit:
            self._shed()
        if self._loading:
            self._ask(now)

    def gone(self, peer: Peer) -> None:
        self._drop([replica for replica in self.replicas.values() if replica.peer is peer])

    def close(self) -> None:
        self._drop(list(self.replicas.values()))

    def tick(self) -> None:
        now = self._clock()
        if self.stalled:
            for replica in self.replicas.values():
                replica.doubt()
                replica.heard_at = now  # the silence was ours
                self._track(replica)
        self._ticked_at = now
        self._drop([each for each in self.replicas.values() if now - each.heard_at > each.timeout])
        self._ask(now)

    def waiting_for(self) -> str | None:
        """Why the workers heard of cannot yet be asked, if they cannot."""
        if self.replicas and all(replica.state == "wrong_secret" for replica in self.replicas.values()):
            return "the bridge hashes with another secret; pass the same one as secret="
        return f"the snapshot of {next(iter(self._loading))} has not arrived" if self._loading else None

    def warn_once(self, text: str, detail: Callable[[], str] | None = None) -> None:
        if len(self._warned) < _MOST_WARNINGS and text not in self._warned:
            self._warned.add(text)
            log.warning("%s", f"{text}; {detail()}" if detail else text)

    def _replica_for(self, peer: Peer, message: Message) -> Replica | None:
        replica = self.replicas.get(message.worker)
        if replica and replica.peer is not peer:
            if replica.epoch != message.epoch:  # or it is one bridge, heard by two ways
                replica.rival = peer
            return None
        if replica and replica.rival:  # both still speak, so this is not one bridge that has restarted
            self.warn_once(
                f"{replica.rival.name} also publishes a worker named {message.worker!r}, and is ignored while "
                f"{peer.name} does; give each worker its own name"
            )
            replica.rival = None
        if replica and replica.epoch >= message.epoch:
            return replica if replica.epoch == message.epoch else None
        # A page is no sign of life, but one of a later epoch does show that this one is over.
        if not isinstance(message, Update | Heartbeat | Snapshot) or (
            isinstance(message, Snapshot) and not replica
        ):
            return None
        if self.models and message.description and message.description.model not in self.models:
            return None  # a greeting has every model's workers
        if replica:
            replica.close()
        elif len(self.replicas) >= MOST_WORKERS:
            self.warn_once(f"a consumer follows {MOST_WORKERS} workers at most, and ignores the rest")
            return None
        replica = Replica(
            self.index, self._budget, self.canonical.fingerprint, peer, message.worker, message.epoch
        )
        self.replicas[replica.name] = replica
        return replica

    def _deliver(self, replica: Replica, message: Message) -> bool:
        """Says whether the worker's model or aliases changed."""
        before = replica.description
        if isinstance(message, Update):
            replica.update(message)
        elif isinstance(message, Heartbeat):
            replica.heartbeat(message)
        elif isinstance(message, Snapshot):
            replica.page(message)
        elif isinstance(message, Goodbye):
            self._drop([replica])
            return False

        self._track(replica)
        after = replica.description
        if after is before or after is None:
            return False
        if replica.state == "wrong_secret":
            self.warn_once(f"{replica.peer.name} hashes with another secret, so its workers never match")
        return before is None or (before.model, before.aliases) != (after.model, after.aliases)

    def _track(self, replica: Replica) -> None:
        if replica.load:
            self._loading[replica.name] = replica
            return
        self._loading.pop(replica.name, None)
        if replica.is_shed:
            self.warn_once(
                f"the index is at its max_memory, so {replica.name} matches nothing until there is room"
            )

    def _shed(self) -> None:
        while self._budget.used > self._budget.limit:
            largest = max(self.replicas.values(), key=lambda replica: replica.bytes)
            largest.shed()
            self._track(largest)

    def _backoff(self, replica: Replica, now: float) -> float:
        """A gap strikes every consumer at once, and may strike again. Only a new worker is loaded at once."""
        replica.loads = replica.loads + 1 if now - replica.loaded_at < _CALM else 1
        replica.loaded_at = now
        if replica.loads == 1 and not replica.sequence:
            return 0.0
        return self._random.uniform(0, min(_FIRST_BACKOFF * 2 ** min(replica.loads, 8), _LONGEST_WAIT / 4))

    def _ask(self, now: float) -> None:
        # A load whose requests go unanswered gives up its place, so that a dead bridge holds up no other.
        places = _LOADS_AT_ONCE
        for replica in list(self._loading.values()):
            load = replica.load
            if not load or not places:
                break
            if load.ask_at is None:
                load.ask_at = now + self._backoff(replica, now)
            if now >= load.ask_at:
                wait = min(_PAGE_TIMEOUT * 2 ** min(load.tries, 8), _LONGEST_WAIT)
                load.ask_at = now + wait * self._random.uniform(1, 1.5)
                load.tries += 1
                replica.peer.ask(codec.encode_one(replica.request(load)))
            places -= load.tries <= 1

    def _drop(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            del self.replicas[replica.name]
            self._loading.pop(replica.name, None)
            replica.close()
        if replicas:
            self._list_scopes()

    def _list_scopes(self) -> None:
        scopes: dict[str, dict[str, None]] = {}
        for replica in self.replicas.values():
            if description := replica.description:
                for name in (description.model, *description.aliases):
                    scopes.setdefault(name, {})[description.model] = None
        self.scopes = {name: tuple(models) for name, models in scopes.items()}
