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
        is_named = request.reservation and request.reservation.worker is not None
        # Such a request as one for a stored response's status costs an engine nothing.
        may_wait = request.kind == "inference" and not (request.only_worker or is_named)
        job = self.eligibility.job_for(request)
        if may_wait and (pause := self.dispatcher.pause_for(job)):
            await asyncio.sleep(pause)
            job = self.eligibility.job_for(request)
        if request.reservation and self.dispatcher.is_in_use(request.booking_id):
            raise Conflict(f"the `id` {request.booking_id!r} is in use; release it, or give another")
        request.job = await self._take_turn(request, job) if may_wait else job

    async def _take_turn(self, request: RequestContext, job: Job) -> Job:
        waiter = Waiter(job)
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
                waiter.job = self.eligibility.job_for(request)  # the caches have changed meanwhile
                if admitted := self.dispatcher.admit(waiter):
                    return admitted
        except BaseException:
            self.dispatcher.leave(waiter)
            raise
        finally:
            request.queue_seconds += perf_counter() - began
            request.wait_reason = waiter.reason
