"""Finds the worker that has a stored response. An engine keeps those in its own memory."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Mapping

from kvbus.http.client.exchange import NoResponse
from kvbus.http.errors import Unavailable
from kvbus.router.fleet.fleet import Fleet, FleetWorker
from kvbus.upstream.client import EngineClient

ID_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.:-]*"  # these need no escaping, and cannot change a path

_FIRST_ID = re.compile(rb'"id"\s*:\s*"([^"]*)"')
_LONGEST_ID = 256
_MOST_REMEMBERED = 100_000
_SEARCH_TIMEOUT = 2.0
_ASKED_AT_ONCE = 16


class StoredResponses:
    """Remembers the latest ids. For any other, such as one that another router relayed, it asks the engines."""

    def __init__(self, fleet: Fleet, engines: EngineClient) -> None:
        self._fleet, self._engines = fleet, engines
        self._workers: OrderedDict[str, str] = OrderedDict()  # names by id, the longest unused first

    def note(self, response_start: bytes, worker: FleetWorker) -> bool:
        """Remember that this worker has the response with these first bytes. Return if they held its id."""
        if found := _FIRST_ID.search(response_start):
            self._remember(found[1].decode("latin-1"), worker)
        return found is not None

    async def holder(self, response_id: str, headers: Mapping[str, str]) -> FleetWorker | None:
        """The worker that has it, or None if none has. Raises Unavailable if that cannot be known."""
        worker = self._fleet.workers.get(self._workers.get(response_id, ""))
        if not worker and len(response_id) <= _LONGEST_ID and re.fullmatch(ID_PATTERN, response_id):
            worker = await self._search(response_id, headers)
        if worker:
            self._remember(response_id, worker)
        return worker

    def _remember(self, response_id: str, worker: FleetWorker) -> None:
        if len(response_id) <= _LONGEST_ID:
            self._workers[response_id] = worker.name
            self._workers.move_to_end(response_id)
            if len(self._workers) > _MOST_REMEMBERED:
                self._workers.popitem(last=False)

    async def _search(self, response_id: str, headers: Mapping[str, str]) -> FleetWorker | None:
        async def status_at(url: str) -> int:
            try:
                sent = self._engines.client_headers(url, headers)
                status, _ = await self._engines.get(
                    url, f"/v1/responses/{response_id}", sent, _SEARCH_TIMEOUT
                )
                return status
            except NoResponse:
                return 503

        # An engine that is known to be gone has lost its store, so it is no reason for doubt.
        workers = list({w.url: w for w in self._fleet.workers.values() if w.url and w.reachable}.values())
        in_doubt = False
        for start in range(0, len(workers), _ASKED_AT_ONCE):
            asked = workers[start : start + _ASKED_AT_ONCE]
            statuses = await asyncio.gather(*(status_at(worker.url) for worker in asked))
            if 200 in statuses:
                return asked[statuses.index(200)]
            in_doubt |= any(status in (429, 502, 503, 504) for status in statuses)
        if in_doubt:
            raise Unavailable("a worker that may have this response does not answer; try again")
        return None
