"""Finds out which of two ways of naming a rank an engine takes. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from kvbus.plugin import Dialect
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.worker import FleetWorker


class RankTrial(NamedTuple):
    """One request's try at the other way, after a worker has rejected the first."""

    worker: FleetWorker
    headers: Mapping[str, str]
    dialect: Dialect

    @classmethod
    def begin(cls, worker: FleetWorker, dialect: Dialect) -> Self:
        described = worker.description.headers
        return cls(
            worker, described if worker.headers != described else _alternative(worker, dialect), dialect
        )

    def confirm(self, fleet: Fleet) -> None:
        """The worker has taken the request, so name all its engine's ranks in this way."""
        is_described = self.headers == self.worker.description.headers
        for rank in fleet.at(self.worker.url):
            rank.headers = rank.description.headers if is_described else _alternative(rank, self.dialect)


def _alternative(worker: FleetWorker, dialect: Dialect) -> Mapping[str, str]:
    return dialect.other_rank_headers(worker.rank) or worker.description.headers
