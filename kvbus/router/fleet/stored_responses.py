"""Finds the worker that has a stored response. An engine keeps those in its own memory."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from kvbus.http.client.exchange import NoResponse
from kvbus.http.errors import NotFound, Unavailable
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.worker import FleetWorker
from kvbus.upstream.client import EngineClient
from kvbus.upstream.tenant import Tenant

ID_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.:-]*"  # these need no escaping, and cannot change a path

_FIRST_ID = re.compile(rb'"id"\s*:\s*"([^"]*)"')
_LONGEST_ID = 256
_MOST_REMEMBERED = 100_000
_SEARCH_TIMEOUT = 2.0
_ASKED_AT_ONCE = 16


class _Stored(NamedTuple):
    worker: str
    tenant: str | None


class StoredResponses:
    """Remembers the latest ids. For any other, such as one that another router relayed, it asks the engines."""

    def __init__(self, fleet: Fleet, engines: EngineClient) -> None:
        self._fleet, self._engines = fleet, engines
        self._by_id: OrderedDict[str, _Stored] = OrderedDict()  # the longest unused first

    def note(self, response_start: bytes, worker: FleetWorker, tenant: str | None) -> bool:
        """Remember that this worker has the response with these first bytes. Return if they held its id."""
        if found := _FIRST_ID.search(response_start):
            self._remember(found[1].decode("latin-1"), _Stored(worker.name, tenant))
        return found is not None

    async def holder(
        self, response_id: str, tenant: Tenant | None, headers: Mapping[str, str]
    ) -> FleetWorker | None:
        """The worker that has it, or None if none has.

        Raises:
            NotFound: It is not this tenant's. The error does not tell whether it exists.
            Unavailable: It cannot be known whether a worker has it.
        """
        stored = self._by_id.get(response_id)
        # An engine that chooses its own ids leaves only this router's memory to tell the owner.
        if tenant and not (tenant.owns(response_id) or (stored and stored.tenant == tenant.name)):
            raise NotFound("there is no such response; it has expired, or was made with another tenant's key")
        worker = self._fleet.workers.get(stored.worker) if stored else None
        if not worker and len(response_id) <= _LONGEST_ID and re.fullmatch(ID_PATTERN, response_id):
            worker = await self._search(response_id, headers)
        if worker:
            self._remember(response_id, _Stored(worker.name, stored.tenant if stored else None))
        return worker

    def _remember(self, response_id: str, stored: _Stored) -> None:
        if len(response_id) <= _LONGEST_ID:
            self._by_id[response_id] = stored
            self._by_id.move_to_end(response_id)
            if len(self._by_id) > _MOST_REMEMBERED:
                self._by_id.popitem(last=False)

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
