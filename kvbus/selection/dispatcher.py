"""Admits and books one router's requests. `kvbus router` and `kvbus replay` both run this code."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvbus.selection.admission.waiter import Waiter
from kvbus.selection.exchange import BookingBus, BookingExchange
from kvbus.selection.jobs import Job, Pair
from kvbus.selection.selector import Selector
from kvbus.selection.terms import Choice, Load, Request, Worker

_LEAST_PREFILL_TO_PAUSE = 10  # times the pause


class Booking(NamedTuple):
    """The worker that will give a request's response, and any that computes its prompt first."""

    choice: Choice  # of the worker that gives the response: an aggregated or a decode worker
    prefill: Choice | None = None
    skips_hand_off: bool = False  # whether a decode worker serves it alone, because it has the prompt


class Dispatcher:
    """Drives a selector: wakes waiting requests when there is room, and tells other routers of each change.

    A job has any `pause_for`, goes through `admit`, which may have it wait, and then goes straight to `book`.
    """

    def __init__(
        self, selector: Selector, clock: Callable[[], float], bus: BookingBus, router_id: int | None = None
    ) -> None:
        self.selector = selector
        self.bookings_made = 0
        self._clock = clock
        self._exchange = BookingExchange(bus, selector, router_id)
        self._renewed: set[str] = set()
        self._renew_at = 0.0

    def set_workers(self, workers: Sequence[Worker], announcers: Sequence[str]) -> None:
        """`announcers` are the workers through whose bridges this router says that it exists."""
        self.selector.set_workers(workers)
        self._exchange.announcers = set(announcers)

    def tick(self) -> None:
        """Call this several times a second, as booked load also falls with time."""
        now = self._clock()
        if now >= self._renew_at:
            self._renew_at = now + self.selector.settings.reservation_seconds / 4
            for request in self._renewed:
                self.selector.renew(request, now)
        self._exchange.repeat(now)
        self.selector.tick(now)
        self._on_change(None, now)

    def pause_for(self, job: Job) -> float:
        """The few milliseconds, in seconds, for which a new job should wait to hear of other routers' choices.

        Routers that get long prompts at the same instant would otherwise all send them to the same idle worker.
        """
        pause = self._exchange.head_start(self._clock())
        return (
            pause if pause and self.selector.prefill_seconds(job) > _LEAST_PREFILL_TO_PAUSE * pause else 0.0
        )

    def admit(self, waiter: Waiter) -> Job | None:
        """Return the waiter's job with only the workers that have room, or None if it has to wait.

        In that case it is in the queue. Call this again when it is woken, or call `leave`.

        Raises:
            NoWorker: No worker could take the job.
            QueueFull: It would have to wait, and the queue is full.
        """
        job, selector, now = waiter.job, self.selector, self._clock()
        self._exchange.listen()
        was_waiting = waiter.need is not None
        if not (was_waiting or selector.note_arrival(waiter, now)):
            return job
        if self._decode_holder(job, now):  # it needs no prefill worker, so it does not wait for one
            selector.turns.discard(waiter, is_admitted=True)
            return job
        if not (room := frozenset([worker.name for worker in selector.take_turn(waiter, now)])):
            if was_waiting:  # its turn passes to the next
                self._on_change(selector.turns.model_of(waiter), now)
            return None
        pairs = [Pair(room.intersection(each.prefill), room.intersection(each.decode)) for each in job.pairs]
        allowed = room if job.request.allowed is None else room.intersection(job.request.allowed)
        return Job(
            replace(job.request, allowed=allowed), [pair for pair in pairs if pair.prefill and pair.decode]
        )

    def leave(self, waiter: Waiter) -> None:
        """Give up a place in the queue."""
        model = self.selector.turns.model_of(waiter)
        self.selector.turns.discard(waiter)
        self._on_change(model, self._clock())

    def is_in_use(self, request: str) -> bool:
        """Whether a request with this id is booked or waiting. That of one which has expired is free again."""
        self.selector.expire(self._clock())
        return request in self.selector

    def select(self, job: Job) -> Choice:
        """Choose a worker, and book nothing."""
        self._exchange.listen()
        return self.selector.select(job.request, self._clock())

    def book(self, job: Job, *, expires: bool = False) -> Booking:
        """Book the best worker or pair. Unless it `expires`, the booking lasts until it is released."""
        now = self._clock()
        self._exchange.listen()
        try:
            booking = (
                self._book_split(job, now) if job.pairs else Booking(self.selector.reserve(job.request, now))
            )
        finally:
            # Only a booking shows how much room it takes. While there is room left, the number woken doubles.
            self._on_change(self.selector.model_of(job.request.id), now, wakes=2)
        if not expires:
            self.bookings_made += 1
            self._renewed.add(booking.choice.request)
            if booking.prefill:
                self._renewed.add(booking.prefill.request)
        return booking

    def book_on(self, worker: str, request: Request) -> Choice:
        """Book this very worker until the request is released, even if it is busy or drained."""
        now = self._clock()
        choice = self.selector.book_on(worker, request, now)
        self._renewed.add(request.id)
        self._exchange.tell(now)
        return choice

    def prefill_complete(self, request: str) -> bool:
        now = self._clock()
        known = self.selector.prefill_complete(request, now)
        self._on_change(self.selector.model_of(request), now)
        return known

    def release(self, request: str, *, failed: bool = False) -> bool:
        now = self._clock()
        self._renewed.discard(request)
        model = self.selector.model_of(request)
        known = self.selector.release(request, now, failed=failed)
        self._on_change(model, now)
        return known

    def loads(self) -> dict[str, Load]:
        return self.selector.loads(self._clock())

    def _book_split(self, job: Job, now: float) -> Booking:
        """Decide between an aggregated worker, a decode worker alone, and a pair."""
        selector = self.selector
        request = job.request
        if holder := self._decode_holder(job, now):
            return Booking(selector.book_on(holder, request, now), skips_hand_off=True)
        pair = job.pairs[0]
        if request.allowed or len(job.pairs) > 1:
            everyone = frozenset(request.allowed or ()).union(
                *(names for each in job.pairs for names in each)
            )
            first = selector.prompt_worker(replace(request, allowed=everyone), now)
            if first in (request.allowed or ()):
                return Booking(selector.reserve(request, now))
            pair = next(each for each in job.pairs if first in each.prefill)
        decode = selector.reserve(decode_leg_of(request, pair.decode), now)
        try:
            return Booking(decode, selector.reserve(prefill_leg_of(request, pair.prefill), now))
        except BaseException:
            selector.release(decode.request, now, failed=True)
            raise

    def _decode_holder(self, job: Job, now: float) -> str | None:
        if not (job.decode_alone and self.selector.settings.decode_tail_tokens):
            return None
        return self.selector.decode_holder(replace(job.request, allowed=job.decode_alone), now)

    def _on_change(self, model: str | None, now: float, wakes: int = 1) -> None:
        """`model` is the one whose workers or queue have changed, if that is known."""
        self.selector.turns.wake(model, wakes, now)
        self._exchange.tell(now)


def decode_leg_of(request: Request, workers: Collection[str] | None = None) -> Request:
    return replace(request, role="decode", allowed=workers, matches={}, whole_on_decode=False)


def prefill_leg_of(request: Request, workers: Collection[str] | None = None) -> Request:
    # The end of a prefill leg is seen, whether or not the request is streamed.
    return replace(
        request,
        id=f"{request.id} prefill",
        role="prefill",
        allowed=workers,
        streamed=True,
        whole_on_decode=False,
    )
