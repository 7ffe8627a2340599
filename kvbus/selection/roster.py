"""A selector's workers, and which of them can serve a request."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, partial

from kvbus.selection.jobs import Job, Roles, among, roles_for
from kvbus.selection.terms import Request, Worker

_MOST_KEPT = 64


class Roster:
    """Most requests allow the same workers, so it keeps its answers for the sets of names that cannot change.

    Attributes:
        workers: All of them, by name.
        serving: Those that are not drained.
    """

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self._draining: set[str] = set()
        self._ranks: dict[str, list[Worker]] = {}  # by instance
        self._list_serving()

    def set_workers(self, workers: Iterable[Worker]) -> None:
        self.workers = {worker.name: worker for worker in workers}
        self._ranks = {}
        for worker in self.workers.values():
            self._ranks.setdefault(worker.instance, []).append(worker)
        self._list_serving()

    def drain(self, name: str, draining: bool) -> None:
        (self._draining.add if draining else self._draining.discard)(name)
        self._list_serving()

    def is_drained(self, worker: Worker) -> bool:
        return worker.name in self._draining or worker.instance in self._draining

    def ranks_of(self, instance: str) -> Sequence[Worker]:
        return self._ranks[instance]

    def has_other_ranks(self, worker: Worker) -> bool:
        return worker.instance != "" and len(self._ranks[worker.instance]) > 1

    def able(self, request: Request) -> Sequence[Worker]:
        """Those that could serve the request by themselves."""
        return self._find(request.allowed, roles_for(request))

    def usable(self, job: Job) -> Sequence[Worker]:
        """As `Job.usable`, of all that are not drained."""
        return job.usable_of(self._find)

    def _find(self, names: Collection[str] | None, roles: Roles) -> tuple[Worker, ...]:
        if names is None or isinstance(names, frozenset):
            return self._find_once(names, roles)
        return among(self.serving, names, roles)

    def _list_serving(self) -> None:
        self.serving = [worker for worker in self.workers.values() if not self.is_drained(worker)]
        self._find_once = lru_cache(_MOST_KEPT)(partial(among, self.serving))
