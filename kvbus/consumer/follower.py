"""Follows the stream: which workers there are, whose word counts for each, and when to ask for a page."""

import logging
from collections.abc import Callable
from random import Random

from kvbus import _native
from kvbus.bus.seam import Peer
from kvbus.consumer.replica import Replica
from kvbus.hashing import CanonicalHash
from kvbus.stream import codec
from kvbus.stream.messages import Goodbye, Heartbeat, Message, Snapshot, Update

log = logging.getLogger("kvbus")

_LOADS_AT_ONCE = 8
_PAGE_TIMEOUT, _LONGEST_WAIT = 0.5, 8.0
_MOST_WARNINGS = 1024


class Follower:
    """Driven by one thread. Others may read `replicas` and `scopes`, and query `index`."""

    def __init__(self, canonical: CanonicalHash, clock: Callable[[], float], random: Random) -> None:
        self.canonical = canonical
        self.index = _native.Index(canonical.native)
        self.replicas: dict[str, Replica] = {}
        self.scopes: dict[str, tuple[str, ...]] = {}  # a model's name or alias, to the scopes that it means
        self._clock, self._random = clock, random
        self._loading: dict[str, Replica] = {}  # oldest first
        self._warned: set[str] = set()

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
        if self._loading:
            self._ask(now)

    def gone(self, peer: Peer) -> None:
        self._drop([replica for replica in self.replicas.values() if replica.peer is peer])

    def close(self) -> None:
        self._drop(list(self.replicas.values()))

    def tick(self) -> None:
        now = self._clock()
        self._drop(
            [replica for replica in self.replicas.values() if now - replica.heard_at > replica.timeout]
        )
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
                self.warn_once(
                    f"{peer.name} also publishes a worker named {message.worker!r}, and is ignored while "
                    f"{replica.peer.name} does; give each worker its own name"
                )
            return None
        if replica and replica.epoch >= message.epoch:
            return replica if replica.epoch == message.epoch else None
        if not isinstance(message, Update | Heartbeat):
            return None
        if replica:
            replica.close()
        replica = Replica(self.index, self.canonical.fingerprint, peer, message.worker, message.epoch)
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

        if replica.load:
            self._loading[replica.name] = replica
        elif self._loading:
            self._loading.pop(replica.name, None)
        after = replica.description
        if after is before or after is None:
            return False
        if replica.state == "wrong_secret":
            self.warn_once(f"{replica.peer.name} hashes with another secret, so its workers never match")
        return before is None or (before.model, before.aliases) != (after.model, after.aliases)

    def _ask(self, now: float) -> None:
        # A load whose requests go unanswered gives up its place, so that a dead bridge holds up no other.
        places = _LOADS_AT_ONCE
        for replica in list(self._loading.values()):
            load = replica.load
            if not load or not places:
                break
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
