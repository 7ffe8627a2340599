"""Holds a request until one of the workers that may take it has room. This is the router's only queue."""

import asyncio
from dataclasses import dataclass
from time import perf_counter

from kvbus.http.errors import Conflict, Overloaded, Unavailable
from kvbus.router.context import RequestContext
from kvbus.router.eligibility.workers import Eligibility
from kvbus.selection import NoWorker, QueueFull
from kvbus.selection.admission.waiter import Waiter
from kvbus.selection.dispatcher import Dispatcher
from kvbus.selection.jobs import Job


@dataclass(frozen=True, kw_only=True)
class Admission:
    eligibility: Eligibility
    dispatcher: Dispatcher

    async def wait(self, request: RequestContext) -> None:
        """Set the request's `job`. Place it with no `await` in between, or its room may be taken."""
        may_wait = self._may_wait(request)
        job = self.eligibility.job_for(request)
        if may_wait and (pause := self.dispatcher.pause_for(job)):
            await asyncio.sleep(pause)
            job = self.eligibility.job_for(request)
        if request.reservation and self.dispatcher.is_in_use(request.booking_id):
            raise Conflict(f"the `id` {request.booking_id!r} is in use; release it, or give another")
        request.job = await self._take_turn(request, job) if may_wait else job

    def _may_wait(self, request: RequestContext) -> bool:
        if request.kind != "inference":  # one such as for a stored response's status costs an engine nothing
            return False
        if request.only_worker:  # which gets it even when it is drained
            return self.dispatcher.selector.is_serving(request.only_worker.name)
        return not request.reservation or request.reservation.worker is None

    async def _take_turn(self, request: RequestContext, job: Job) -> Job:
        waiter = Waiter(job, size=len(request.body.raw) + request.body.parsed_bytes)
        try:
            return self.dispatcher.admit(waiter) or await self._wait_in_queue(request, waiter)
        except NoWorker as error:
            raise Unavailable(str(error)) from None
        except QueueFull as error:
            raise Overloaded(str(error)) from None

    async def _wait_in_queue(self, request: RequestContext, waiter: Waiter) -> Job:
        woken = asyncio.Event()
        waiter.wake = woken.set
        began = perf_counter()
        try:
            while True:
                await woken.wait()
                woken.clear()
                if waiter.ended == "released":
                    raise Conflict("the reservation was released while it waited")
                if waiter.ended == "displaced":
                    raise self.dispatcher.selector.turns.full()
                if waiter.ended == "closed":
                    raise Unavailable("the router stopped while the request waited; try again")
                waiter.job = self.eligibility.job_for(request)  # the caches have changed meanwhile
                if not self._may_wait(request):
                    self.dispatcher.leave(waiter)
                    return waiter.job
                if admitted := self.dispatcher.admit(waiter):
                    return admitted
        except BaseException:
            self.dispatcher.leave(waiter)
            raise
        finally:
            request.queue_seconds += perf_counter() - began
            request.wait_reason = waiter.reason
