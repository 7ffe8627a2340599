"""Holds a request until one of the workers that may take it has room. This is the router's only queue."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from kvbus.http.errors import Conflict, Overloaded, Unavailable
from kvbus.router.context import RequestContext
from kvbus.router.eligibility.workers import Eligibility
from kvbus.selection import NoWorker, QueueFull
from kvbus.selection.dispatcher import Dispatcher
from kvbus.selection.jobs import Job
from kvbus.selection.queue import Waiter

_RECHECK_EVERY = 1.0  # seconds between a waiting request's checks of which workers could take it


@dataclass(frozen=True, kw_only=True)
class Admission:
    eligibility: Eligibility
    dispatcher: Dispatcher

    async def wait(self, request: RequestContext) -> None:
        """Set the request's `job`. Place it with no `await` in between, or its room may be taken."""
        if request.reservation and self.dispatcher.is_in_use(request.booking_id):
            raise Conflict(f"the `id` {request.booking_id!r} is in use; release it, or give another")
        job = self.eligibility.job_for(request)
        has_no_choice = request.only_worker or (
            request.reservation and request.reservation.worker is not None
        )
        request.job = (
            await self._take_turn(request, job) if self.dispatcher.has_queue and not has_no_choice else job
        )

    async def _take_turn(self, request: RequestContext, job: Job) -> Job:
        woken = asyncio.Event()
        waiter = Waiter(job, woken.set)
        try:
            while not (admitted := self.dispatcher.admit(waiter)):
                while not await _is_set_within(woken, _RECHECK_EVERY):
                    waiter.job = self.eligibility.job_for(request, with_matches=False)
                woken.clear()
                if waiter.was_released:
                    raise Conflict("the reservation was released while it waited")
                waiter.job = self.eligibility.job_for(request)  # the caches have changed meanwhile
            return admitted
        except NoWorker as error:
            raise Unavailable(str(error)) from None
        except QueueFull as error:
            raise Overloaded(str(error)) from None
        except BaseException:
            self.dispatcher.leave(waiter)
            raise


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
