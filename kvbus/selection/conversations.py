"""Remembers where each conversation went, for the requests and workers of which the index knows too little."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from kvbus.selection.cache_space import CacheSpace
from kvbus.selection.terms import Request

# A chat template may render the end of one turn differently in the next, so an earlier prefix is kept too.
_KEPT_HASHES = (0, 2)  # counted back from a prompt's last hash


class Visit(NamedTuple):
    """A prefix was sent to this worker."""

    worker: str
    tokens: int
    number: int  # later visits have higher ones
    written: float  # the worker's `WorkerWrites.total` at the time
    ended_at: float | None = None  # when its answer ended, if it has
    by_session: bool = False  # if so, nothing shows that a later request begins with the same tokens


class Conversations:
    """At most `size` prefixes, each with the worker that last got it. The least recently sent go first."""

    def __init__(self, size: int, hash_tokens: int, space: CacheSpace) -> None:
        self._size, self._hash_tokens, self._space = size, hash_tokens, space
        self._visits: OrderedDict[Hashable, Visit] = OrderedDict()
        self._count = 0
        self._in_flight: Counter[Hashable] = Counter()  # requests, by session
        self._forgotten_to: dict[str, int] = {}  # for each worker, the number of its last visit that is gone

    def set_workers(self, names: Iterable[str]) -> None:
        self._forgotten_to = {name: self._forgotten_to.get(name, self._count) for name in names}

    def remember(self, request: Request, worker: str) -> list[Hashable]:
        """Return the keys under which it was remembered, for `undo`."""
        lengths: dict[Hashable, int] = dict(self.prefixes(request))
        lengths |= dict.fromkeys(self._names(request), request.tokens)
        self.add(lengths.items(), worker)
        return list(lengths)

    def prefixes(self, request: Request) -> list[tuple[int, int]]:
        """Return the hash and length of each prefix by which the request's next turn will be known."""
        blocks = min(len(request.hashes), request.tokens // self._hash_tokens)
        ends = (blocks - back for back in _KEPT_HASHES if back < blocks)
        return [(request.hashes[end - 1], end * self._hash_tokens) for end in ends]

    def to_share(self, request: Request) -> list[tuple[int, int]]:
        """Return the keys and lengths for other routers. Only a number of 64 bits can go on the bus."""
        named = [
            (key, request.tokens) for key in self._names(request) if isinstance(key, int) and 0 < key < 2**64
        ]
        return [*self.prefixes(request), *named]

    def _names(self, request: Request) -> Iterable[Hashable]:
        return filter(None, (request.session, *request.turns[-1:]))

    def add(
        self, lengths: Iterable[tuple[Hashable, int]], worker: str, ended_at: float | None = None
    ) -> None:
        self._count += 1
        written = self._space.workers[worker].total
        for key, tokens in lengths:
            self._visits.pop(key, None)
            self._visits[key] = Visit(worker, tokens, self._count, written, ended_at)
        while len(self._visits) > self._size:
            self._visits.popitem(last=False)

    def note_end(self, keys: Iterable[Hashable], now: float) -> None:
        for key in keys:
            if visit := self._visits.get(key):
                self._visits[key] = Visit(visit.worker, visit.tokens, visit.number, visit.written, now)

    def last_visit(self, hashes: Sequence[int]) -> Visit | None:
        """The longest earlier prompt with which this one begins, unless its worker has restarted or gone since."""
        visit = next(filter(None, map(self._visits.get, reversed(hashes))), None)
        return visit if visit and visit.number > self._forgotten_to.get(visit.worker, self._count) else None

    def begin(self, session: Hashable) -> None:
        if session is not None:
            self._in_flight[session] += 1

    def end(self, session: Hashable) -> None:
        if session is not None:
            self._in_flight[session] -= 1
            if not self._in_flight[session]:
                del self._in_flight[session]

    def recall_session(self, session: Hashable) -> Visit | None:
        """A conversation's turns come one after another, so requests that overlap only share its name."""
        return None if session in self._in_flight else self.recall([session])

    def undo(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._visits.pop(key, None)

    def recall(self, keys: Iterable[Hashable]) -> Visit | None:
        """Return the visit of the first of these keys whose prefix may still be cached."""
        for visit in filter(None, map(self._visits.get, keys)):
            if visit.number > self._forgotten_to.get(visit.worker, self._count):
                written_since = self._space.workers[visit.worker].total - visit.written
                if written_since < self._space.capacity(visit.worker):
                    return visit
        return None

    def forget(self, worker: str, up_to: Visit | None = None) -> None:
        """Forget all that went to the worker, or only this visit and older ones, which a cache evicts first."""
        if worker in self._forgotten_to:
            number = up_to.number if up_to else self._count
            self._forgotten_to[worker] = max(number, self._forgotten_to[worker])
