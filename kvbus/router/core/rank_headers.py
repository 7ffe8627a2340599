"""Finds out which of two ways of naming a rank an engine takes. No I/O."""

from collections.abc import Mapping

from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.request import ClientRequest


class RankTrial:
    """One request's try at the other way, after a worker has rejected the first."""

    def __init__(self, request: ClientRequest) -> None:
        self._request = request
        self._worker: FleetWorker | None = None
        self._headers: Mapping[str, str] = {}

    def headers_for(self, worker: FleetWorker) -> Mapping[str, str]:
        return self._headers if worker is self._worker else worker.headers

    def begin(self, worker: FleetWorker) -> bool:
        """Return whether this worker's engine has another way, and this request has not tried one."""
        if self._worker or not worker.headers:
            return False
        sent, described = worker.headers, worker.description.headers
        self._worker, self._headers = (
            worker,
            described if sent != described else self._alternative_for(worker),
        )
        return self._headers != sent

    def confirm(self, worker: FleetWorker, fleet: Fleet) -> None:
        """This worker has taken the request. If it was named in the other way, use that for all its ranks."""
        for rank in fleet.at(worker.url) if worker is self._worker else ():
            is_described = self._headers == worker.description.headers
            rank.headers = rank.description.headers if is_described else self._alternative_for(rank)

    def _alternative_for(self, worker: FleetWorker) -> Mapping[str, str]:
        described = worker.description
        other = self._request.dialect(described.engine).call("other_rank_headers", described.rank)
        return other or described.headers
