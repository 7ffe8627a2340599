"""Takes a request through the router's stages, from top to bottom."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbus.http.errors import Unavailable
from kvbus.router.context import RequestContext
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.lease import Lease, LeaseServices
from kvbus.router.record import RequestObserver
from kvbus.router.stages.admission import Admission
from kvbus.router.stages.intake import Intake
from kvbus.router.stages.placement import Placement
from kvbus.router.stages.retries import Retries
from kvbus.router.stages.tokenizing import Tokenizing
from kvbus.selection import Choice


@dataclass(frozen=True, kw_only=True)
class Director:
    """Every front end calls this. A request that cannot be served raises a RequestError."""

    intake: Intake
    tokenizing: Tokenizing
    admission: Admission
    placement: Placement
    retries: Retries
    services: LeaseServices
    observers: Sequence[RequestObserver]

    async def route(self, request: RequestContext) -> Lease:
        await self.intake.read(request)  # its tenant, API, model, adapter, salt, priority and session
        await self.tokenizing.tokenize(request)  # its token ids, from an engine
        await self.admission.wait(request)  # the workers that may take it, once one has room
        self.placement.choose(request)  # the best of them, which is booked
        return Lease(request, self.services)  # what to send there; its end releases the booking

    def finish(self, request: RequestContext, status: int) -> None:
        """Give the observers the request's record, however it ended. `status` is what its client got."""
        record = request.record(status)
        for observe in self.observers:
            observe(record)

    async def retry(self, failed: Lease) -> Lease:
        """Lease another worker, unless that is not safe or no other could do better.

        End the lease first, to say what went wrong. Otherwise it ends as abandoned, and is not retried.
        """
        request = failed.request
        failed.end("abandoned")
        if failed.is_accepted:
            raise Unavailable("an engine has accepted this request, so it cannot be sent again")
        if self.retries.try_other_rank_name(request, failed.deciding_worker):
            self.placement.repeat(request)
        else:
            async with self.retries.attempt(request, failed.deciding_worker):
                await self.admission.wait(request)
                self.placement.choose(request)
        return Lease(request, self.services)

    def move(self, lease: Lease, worker: FleetWorker) -> Lease:
        """Move a lease to the worker that a gateway has really sent its request to, unless it is too late for that."""
        if lease.is_accepted or lease.has_ended:
            return lease
        with lease.giving_up_worker():
            self.placement.move(lease.request, worker)
        return Lease(lease.request, self.services)

    async def reserve(self, request: RequestContext) -> Choice:
        """Book a worker for the request's `reservation`, until the caller releases that or it expires."""
        await self.intake.read_reservation(request)
        await self.admission.wait(request)
        return self.placement.reserve(request)

    async def select(self, request: RequestContext) -> Choice:
        """As `reserve`, but book nothing, and so wait for nothing."""
        await self.intake.read_reservation(request)
        return self.placement.select(request)
