"""A selector's workers, and which of them can serve a request."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from kvbus.base.terms import Role
from kvbus.selection.jobs import Job, roles_for
from kvbus.selection.terms import Request, Worker

_MOST_KEPT = 64

_Question: TypeAlias = tuple[frozenset[str] | None, tuple[Role, ...]]


class Roster:
    """Most requests allow the same workers, so it keeps its answers for the sets of names that cannot change.

    Attributes:
        workers: All of them, by name.
        serving: Those that are not drained.
    """

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.serving: Sequence[Worker] = ()
        self._draining: set[str] = set()
        self._answers: dict[_Question, tuple[Worker, ...]] = {}

    def set_workers(self, workers: Iterable[Worker]) -> None:
        self.workers = {worker.name: worker for worker in workers}
        self._list_serving()

    def drain(self, name: str, draining: bool) -> None:
        (self._draining.add if draining else self._draining.discard)(name)
        self._list_serving()

    def is_drained(self, worker: Worker) -> bool:
        return worker.name in self._draining or worker.instance in self._draining

    def able(self, request: Request) -> Sequence[Worker]:
        """Those that could serve the request by themselves."""
        return self._among(request.allowed, roles_for(request))

    def usable(self, job: Job) -> Sequence[Worker]:
        """As `Job.usable`, of all that are not drained."""
        usable = self.able(job.request)
        for pair in job.pairs:
            prefill = self._among(pair.prefill, ("prefill",))
            decode = self._among(pair.decode, ("decode",))
            if prefill and decode:
                usable = [*usable, *prefill, *decode]
        return usable

    def _among(self, names: Collection[str] | None, roles: tuple[Role, ...]) -> tuple[Worker, ...]:
        if not (names is None or isinstance(names, frozenset)):
            return self._find(names, roles)
        if (found := self._answers.get((names, roles))) is None:
            if len(self._answers) >= _MOST_KEPT:
                self._answers.clear()
            found = self._answers[names, roles] = self._find(names, roles)
        return found

    def _find(self, names: Collection[str] | None, roles: tuple[Role, ...]) -> tuple[Worker, ...]:
        return tuple([w for w in self.serving if w.role in roles and (names is None or w.name in names)])

    def _list_serving(self) -> None:
        self.serving = [worker for worker in self.workers.values() if not self.is_drained(worker)]
        self._answers.clear()
