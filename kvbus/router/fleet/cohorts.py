"""Groups the workers that no rule can tell apart, so that a request is checked against one of each. No I/O."""

import random
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from kvbus.router.fleet.worker import FleetWorker

_MOST_KEPT = 64
_FEW = 8  # workers of a large cohort among which a request finds one to tokenize it
_SAMPLE_LASTS = 64  # requests, so that most of them find a connection open


class Members(NamedTuple):
    workers: Sequence[FleetWorker]
    names: frozenset[str]

    @classmethod
    def of(cls, workers: Sequence[FleetWorker]) -> "Members":
        return cls(workers, frozenset([worker.name for worker in workers]))


class _Cohort:
    def __init__(self) -> None:
        self.workers: list[FleetWorker] = []
        self._sample: list[FleetWorker] = []
        self._uses_left = 0
        self._turn = random.getrandbits(32)

    def sample(self) -> Sequence[FleetWorker]:
        if len(self.workers) <= 2 * _FEW:
            return self.workers
        if not self._uses_left:
            self._uses_left = _SAMPLE_LASTS
            # One engine with a render route serves the whole fleet, so once it is found, every sample has it.
            rendering = [worker for worker in self.workers if worker.renders]
            some = random.sample(self.workers, _FEW) + random.sample(rendering, min(len(rendering), _FEW))
            self._sample = list(dict.fromkeys(some))
        self._uses_left -= 1
        # One more worker is new each time, so that such an engine is found soon.
        self._turn += 1
        newcomer = self.workers[self._turn % len(self.workers)]
        return self._sample if newcomer in self._sample else [*self._sample, newcomer]


class Cohorts:
    """The fleet at one moment. The first worker of each cohort is its *leader*, and stands for the others.

    Attributes:
        leaders: One worker of each cohort.
    """

    def __init__(self, workers: Iterable[FleetWorker], troubled: Collection[FleetWorker]) -> None:
        """Each of the `troubled` workers is a cohort of its own, so its health may change without notice."""
        by_traits: dict[Hashable, _Cohort] = {}
        for worker in workers:
            key = worker if worker in troubled else _traits(worker)
            (by_traits.get(key) or by_traits.setdefault(key, _Cohort())).workers.append(worker)
        self._cohorts = {cohort.workers[0]: cohort for cohort in by_traits.values()}
        self.leaders = list(self._cohorts)
        self._members = lru_cache(_MOST_KEPT)(partial(_members, self._cohorts))
        self._leaders_by_model: dict[str, list[FleetWorker]] = {}

    def leaders_among(self, model: str, workers: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
        """`workers` are all those of the model with this name or alias."""
        if model not in self._leaders_by_model:
            self._leaders_by_model[model] = [worker for worker in workers if worker in self._cohorts]
        return self._leaders_by_model[model]

    def members(self, leaders: Sequence[FleetWorker]) -> Members:
        """All the workers for which these stand. The same question gets the very same set of names."""
        return self._members(tuple(leaders))

    def sample(self, leaders: Sequence[FleetWorker]) -> list[FleetWorker]:
        """Enough of the workers for which these stand to find one that tokenizes quickly and exactly."""
        return [worker for leader in leaders for worker in self._cohorts[leader].sample()]


def _members(cohorts: Mapping[FleetWorker, _Cohort], leaders: tuple[FleetWorker, ...]) -> Members:
    return Members.of([worker for leader in leaders for worker in cohorts[leader].workers])


def _traits(worker: FleetWorker) -> Hashable:
    """All that `router/eligibility` may ask of a worker that is not troubled."""
    return (
        worker.engine,
        worker.release,
        worker.model,
        worker.aliases,
        worker.adapters,
        worker.role,
        worker.context_length,
        worker.state,
        worker.takes_requests,
        bool(worker.url),
    )
