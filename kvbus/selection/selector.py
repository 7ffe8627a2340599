"""Takes each request through its life: waiting, reserved on a worker, and released."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import get_args

from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.base.terms import MAY_BE_HIGH, MAY_BE_LOW, EngineLoad, Role
from kvbus.selection.admission.gate import Gate
from kvbus.selection.admission.turns import Turns, no_worker
from kvbus.selection.admission.waiter import Waiter
from kvbus.selection.bookings import Hashes, WorkerBookings
from kvbus.selection.cache_space import CacheSpace
from kvbus.selection.chooser import Chooser
from kvbus.selection.conversations import Conversations
from kvbus.selection.disaggregation import decode_holder, prompt_worker
from kvbus.selection.guesses import Guesses
from kvbus.selection.jobs import Job, longest_match
from kvbus.selection.news import News
from kvbus.selection.policy import Kv, Policy
from kvbus.selection.reservation import Reservation
from kvbus.selection.roster import Roster
from kvbus.selection.terms import Choice, Load, Matches, NoWorker, Request, Settings, Worker
from kvbus.selection.working_set import segments_of


class Selector:
    """Chooses a worker for each request, and books its load until the request is released.

    A request is reserved with `reserve` or `submit`, reported with `prefill_complete` at its first token, and
    ended with `release`. Each `now` is in seconds on one steady clock, such as `time.monotonic`. A selector
    is not thread-safe: use it from one thread or one event loop.

    Args:
        policy: Gives each worker a cost. The default is the "kv" policy.
        settings: The default is `Settings()`.
        seed: Fixes the order of the first choices among equal workers, and any sampling.

    Attributes:
        expired: How many reservations have timed out without being released.
    """

    def __init__(
        self, policy: Policy | None = None, settings: Settings | None = None, seed: int | None = None
    ) -> None:
        self.policy = policy or Kv()
        self.settings = settings or Settings()
        self.expired = 0
        self.turns = Turns(self.settings, self._make_gate)
        self._woken: deque[Waiter] = deque()  # of those that `submit` has put in the queue
        self._bookings: dict[str, WorkerBookings] = {}
        self._news = News()
        self._roster = Roster()
        self._reservations: OrderedDict[str, Reservation] = OrderedDict()  # in the order of their expiry
        self._guesses = Guesses(self.settings.guess_seconds)
        self._unseen_prefills: list[tuple[float, str]] = []  # a heap of when each is assumed to end
        self._space = CacheSpace(self.settings.cache_tokens)
        self._conversations = Conversations(
            self.settings.remembered_prefixes, self.settings.hash_tokens, self._space
        )
        self._chooser = Chooser(self.settings, self._roster, self._space, self._conversations, seed)

    def set_workers(self, workers: Iterable[Worker]) -> None:
        """Replace the `workers`. One that leaves and returns keeps its reservations and drain state."""
        self._roster.set_workers(workers)
        for name in [
            name
            for name, each in self._bookings.items()
            if not (name in self._roster.workers or each.requests)
        ]:
            del self._bookings[name]
        for name in self._roster.workers.keys() - self._bookings.keys():
            on_change = partial(self._note_change, name)
            self._bookings[name] = WorkerBookings(
                name, self.settings, self._chooser.in_flight, self._chooser.guessed, on_change
            )
        self._news.keep_only(self._bookings)
        self._chooser.set_workers(self._bookings)
        self._space.set_workers(list(self._roster.workers))
        self._conversations.set_workers(self._roster.workers)
        self.turns.set_workers(self._roster.workers.values(), self._roster.serving)
        for name, worker in self._roster.workers.items():
            self._bookings[name].speeds = self.turns.gate(worker.model).speeds

    def report(
        self, worker: str, at: float, load: EngineLoad | None = None, stored_tokens: int | None = None
    ) -> None:
        """Take in what is known of a worker beyond this selector's own bookings. An unknown worker is ignored.

        Args:
            worker: The worker's name.
            at: The time at which `load` was true.
            load: The engine's own load, as in `WorkerStatus.load`.
            stored_tokens: The worker's counter of that name, which counts all that it has stored.
        """
        if worker not in self._roster.workers:
            return
        self._chooser.note_change(worker)
        if load:
            self._bookings[worker].others.report(load, at)
            self._gate_of(worker).report(worker, load, at)
            self._space.set_capacity(worker, load.capacity_tokens or 0)
        if stored_tokens is not None:
            self._space.report(worker, stored_tokens)

    def report_bookings(self, worker: str, router: Hashable, load: Load, now: float) -> None:
        """Take what another `router` has booked on the `worker`. It counts for 3 seconds, unless it is repeated."""
        if worker in self._roster.workers:
            self._bookings[worker].others.note_router(router, load, now)
            self._chooser.note_other_router(router, now)
            self._chooser.note_change(worker)
            if load.prefixes and self.policy.guesses:
                usual_end = now + self._gate_of(worker).speeds.usual_answer
                self._conversations.add(load.prefixes, worker, ended_at=usual_end)
            self._gate_of(worker).note_use(worker, load.segments, now)

    def other_routers(self, now: float) -> Collection[Hashable]:
        """Those that have lately been given to `report_bookings`."""
        return self._chooser.other_routers(now)

    def changed_loads(self, now: float) -> dict[str, Load]:
        """As `loads`, but only for the workers whose bookings have changed since the last call."""
        self.expire(now)
        self._news.keep_only(self._roster.workers)
        return self._news.take(partial(self._load_of, now=now))

    def report_hit(self, request: str, prompt_tokens: int, cached_tokens: int) -> None:
        """Give the engine's figures for the request with this id, before it is released.

        If it was sent after its prefix and did not find it, the worker's older conversations are forgotten.
        """
        if not (reservation := self._reservations.get(request)):
            return
        evicted = 0.0 if reservation.worker.accuracy in MAY_BE_HIGH else reservation.predicted - cached_tokens
        pause = 0.0  # it was evicted while the request was in the engine's queue
        if (visit := reservation.recalled) and not visit.by_session:
            # The lengths here may be estimates, so shares are compared.
            expected = prompt_tokens * min(visit.tokens / max(reservation.tokens, 1), 1.0)
            if cached_tokens < expected / 2 - self.settings.hash_tokens:
                self._conversations.forget(visit.worker, up_to=visit)
                if visit.ended_at is not None:  # the index could not show this eviction
                    evicted = expected - cached_tokens
                    pause = reservation.booked_at - visit.ended_at
        reservation.gate.note_eviction(evicted, pause, reservation.booked_at)

    def forget(self, worker: str) -> None:
        """Record that the cache of the worker with this name is empty, as after a restart or a clear."""
        if worker in self._roster.workers:
            self._conversations.forget(worker)
            self._space.clear(worker)
            self._chooser.note_change(worker)
            self._guesses.forget_worker(self._bookings[worker])

    def drain(self, name: str, draining: bool = True) -> None:
        """Stop or resume sending new requests to a worker. Its present reservations are not affected.

        Args:
            name: A worker's name, or an instance's name for all its ranks. It need not be known yet.
            draining: False to resume.
        """
        self._roster.drain(name, draining)
        self.turns.set_workers(self._roster.workers.values(), self._roster.serving)

    def is_draining(self, worker: str) -> bool:
        """Whether this worker, or its instance, is drained. An unknown worker is not."""
        return worker in self._roster.workers and self._roster.is_drained(self._roster.workers[worker])

    def is_serving(self, worker: str) -> bool:
        """Whether this worker is known, and not drained."""
        return worker in self._roster.workers and not self.is_draining(worker)

    def loads(self, now: float) -> dict[str, Load]:
        """Return each worker's booked load at the time `now`, by name."""
        self.expire(now)
        return {name: self._load_of(name, now) for name in self._roster.workers}

    @property
    def waiting(self) -> int:
        """How many requests are in the queue."""
        return len(self.turns)

    def __contains__(self, request: str) -> bool:
        """Whether this id is reserved or waiting."""
        return request in self._reservations or self.turns.find(request) is not None

    def select(self, request: Request, now: float) -> Choice:
        """Choose a worker for `request`, without booking any load.

        Raises:
            NoWorker: No worker can take the request.
        """
        self.expire(now)
        choice = self._chooser.choose(self.policy, request, self._eligible(request), now).choice
        self._chooser.note_chosen(choice.worker)
        return choice

    def decode_holder(self, request: Request, now: float) -> str | None:
        """Return the name of a decode worker that should serve `request` with no hand-off, or None.

        It has most of the prompt, with the rest within `Settings.decode_tail_tokens`. It is not busy, and is not
        loaded much more than the others. Nothing is booked: reserve it with `Request.whole_on_decode`.
        """
        self.expire(now)
        free = self._not_busy(self._roster.able(replace(request, role="decode")), now)
        return decode_holder(self._chooser, request, free, self.settings, now)

    def prompt_worker(self, request: Request, now: float) -> str:
        """Return the name of the aggregated or prefill worker that should compute the prompt of `request`.

        It is for a fleet with both kinds. A prefill worker also bears the cost of the best decode worker.
        Nothing is booked.

        Raises:
            NoWorker: Neither an aggregated worker nor a pair can take the request.
        """
        self.expire(now)
        able = {
            role: self._roster.able(replace(request, role=role, whole_on_decode=False))
            for role in get_args(Role)
        }
        free = {role: self._not_busy(workers, now) for role, workers in able.items()}
        for workers in (free, able):
            if name := prompt_worker(self._chooser, self.policy, request, workers, now):
                return name
        raise NoWorker(
            "no aggregated worker, and no pair, can take the request; add one, or stop draining one"
        )

    def book_on(self, worker: str, request: Request, now: float) -> Choice:
        """Book `request` on the `worker` of this name, even if it is busy, drained or not allowed.

        Raises:
            NoWorker: The worker is unknown.
            KvbusError: The request's id is already reserved or waiting.
        """
        self._check_new(request, now)
        if worker not in self._roster.workers:
            raise NoWorker(f"the worker {worker!r} is unknown; select another")
        return self._book(request, [self._roster.workers[worker]], now)

    def reserve(self, request: Request, now: float, worker: str | None = None) -> Choice:
        """Choose a worker and book the request on it, however busy it is.

        Args:
            request: The request to book.
            now: The time.
            worker: The name of a worker to use, instead of choosing one.

        Raises:
            NoWorker: No worker can take the request, or the one that was named cannot.
            KvbusError: The request's id is already reserved or waiting.
        """
        self._check_new(request, now)
        eligible = self._eligible(request)
        if worker is not None and not (eligible := [one for one in eligible if one.name == worker]):
            raise NoWorker(f"the worker {worker!r} is unknown, draining or not allowed; select another")
        return self._book(request, eligible, now)

    def submit(self, request: Request, now: float) -> Choice | None:
        """As `reserve`, but return None if `request` has to wait. `admit` books it later.

        It waits while the workers that it needs are busy or short of cache space, or are wanted by one ahead of it.

        Raises:
            NoWorker: No worker can take the request.
            QueueFull: It would have to wait, and the queue is full.
            KvbusError: The request's id is already reserved or waiting.
        """
        self._check_new(request, now)
        waiter = Waiter(Job(request), can_be_displaced=False)
        waiter.wake = partial(self._woken.append, waiter)
        self.note_arrival(waiter, now)
        self.turns.tick(now)
        room = self.take_turn(waiter, now)
        return self._book(request, room, now) if room else None

    def note_arrival(self, waiter: Waiter, now: float) -> bool:
        """Learn from a new job whether its conversation was evicted while it was away.

        Return whether it may have to wait. That is quick to tell, and in a fleet that copes it is False.
        """
        request = waiter.job.request
        if not (gate := self._gate_for(waiter.job)):
            return True
        gate.note_arrival(request, now)
        visit = self._conversations.last_visit(request.hashes)
        if visit and visit.ended_at is not None:
            gate.thrashing.note_return(visit.tokens, now - visit.ended_at)
            if self._roster.workers[visit.worker].accuracy not in MAY_BE_LOW:
                waiter.evicted_tokens = visit.tokens - longest_match(request.matches)
                gate.note_eviction(waiter.evicted_tokens, now - visit.ended_at, now)
        return gate.may_hold

    def prefill_seconds(self, job: Job) -> float:
        """How long its prefill would take on an idle worker that has the most of its prompt."""
        gate = self._gate_for(job)
        return (
            (job.request.tokens - longest_match(job.request.matches)) / gate.speeds.prefill_rate
            if gate
            else 0.0
        )

    def take_turn(self, waiter: Waiter, now: float) -> Sequence[Worker]:
        """Return the workers on which the waiter's job may be booked now. If there are none, it is in the queue."""
        self.expire(now)
        return self.turns.take_turn(waiter, self._roster.usable(waiter.job), self.policy, now)

    def model_of(self, request: str) -> str | None:
        """The model of the worker on which the request with this id is reserved."""
        return found.worker.model if (found := self._reservations.get(request)) else None

    def admit(self, now: float, rematch: Callable[[Request], Matches] | None = None) -> list[Choice]:
        """Reserve workers for the waiting requests that now have room, and return the choices.

        Call this whenever load may have fallen.

        Args:
            now: The time.
            rematch: Returns a request's present matches, since caches change while it waits.
        """
        self.expire(now)
        choices: list[Choice] = []
        self.turns.tick(now)
        while True:
            if not self._woken:
                self.turns.wake(None, 1, now)
            if not self._woken:
                return choices
            if self.turns.has(waiter := self._woken.popleft()):
                if rematch:
                    waiter.job = Job(replace(waiter.job.request, matches=rematch(waiter.job.request)))
                if room := self.take_turn(waiter, now):
                    choices.append(self._book(waiter.job.request, room, now))

    def prefill_complete(self, request: str, now: float) -> bool:
        """Record that the request with this id has produced its first token, and renew its reservation.

        Return False if the id has no reservation.
        """
        if known := self.renew(request, now):
            self._reservations[request].begin_answer(now)
        return known

    def renew(self, request: str, now: float) -> bool:
        """Restart the lifetime of the reservation with this id. Return False if there is none."""
        self.expire(now)
        if reservation := self._reservations.get(request):
            reservation.until = now + self.settings.reservation_seconds
            self._reservations.move_to_end(request)
        return reservation is not None

    def release(self, request: str, now: float, *, failed: bool = False) -> bool:
        """End a request's reservation, or take it out of the queue. Return False if its id is in neither.

        Args:
            request: The request's id.
            now: The time.
            failed: Whether it failed, in which case its prompt is no longer assumed to be cached on the
                worker.
        """
        self.expire(now)
        if failed:
            self._guesses.forget(request)
        if waiter := self.turns.find(request):
            self.turns.end(waiter, "released")
            return True
        if reservation := self._reservations.pop(request, None):
            if failed:
                self._conversations.undo(reservation.remembered)
            else:
                reservation.learn_from_answer(now)
                self._conversations.note_end(reservation.remembered, now)
            self._end(reservation, now)
        return reservation is not None

    def tick(self, now: float) -> None:
        """Do what time alone calls for. Call it several times a second, unless you call `admit`."""
        self.turns.tick(now)
        self._chooser.catch_up(now)

    def _note_change(self, worker: str) -> None:
        self._news.note_change(worker)
        self._chooser.note_change(worker)

    def _end(self, reservation: Reservation, now: float) -> None:
        reservation.end(now)
        self._conversations.end(reservation.session)
        self._news.note_segments(reservation.worker.name, reservation.segments)

    def _make_gate(self) -> Gate:
        return Gate(self.settings, self._bookings, self._space, self._chooser)

    def _gate_of(self, worker: str) -> Gate:
        return self.turns.gate(self._roster.workers[worker].model)

    def _gate_for(self, job: Job) -> Gate | None:
        names = job.pairs[0].prefill if job.pairs else job.request.allowed
        known = (
            name
            for name in (self._roster.workers if names is None else names)
            if name in self._roster.workers
        )
        return next(map(self._gate_of, known), None)

    def _load_of(self, worker: str, now: float) -> Load:
        bookings = self._bookings[worker]
        prefill = max(round(bookings.prefill_tokens(now)), 0)
        return Load(
            bookings.requests,
            prefill,
            bookings.decode_tokens,
            self._roster.is_drained(self._roster.workers[worker]),
        )

    def _check_new(self, request: Request, now: float) -> None:
        self.expire(now)
        if request.id in self:
            raise KvbusError(f"the request id {request.id!r} is in use; release it, or give another")

    def expire(self, now: float) -> None:
        """End whatever has run out by `now`. Every method that is given the time does so first."""
        while self._reservations and next(iter(self._reservations.values())).until <= now:
            self._end(self._reservations.popitem(last=False)[1], now)
            self.expired += 1
        self._guesses.expire(now)
        while self._unseen_prefills and self._unseen_prefills[0][0] <= now:
            request = heapq.heappop(self._unseen_prefills)[1]
            if request in self._reservations:
                self._reservations[request].bookings.end_prefill(request, now)

    def _eligible(self, request: Request) -> Sequence[Worker]:
        if eligible := self._roster.able(request):
            return eligible
        raise no_worker(request)

    def _not_busy(self, workers: Sequence[Worker], now: float) -> Sequence[Worker]:
        if not self.settings.has_limits:
            return workers
        return [worker for worker in workers if not self._bookings[worker.name].is_busy(now)]

    def _book(self, request: Request, workers: Sequence[Worker], now: float) -> Choice:
        decision = self._chooser.choose(self.policy, request, workers, now)
        settings, choice = self.settings, decision.choice
        worker = self._roster.workers[choice.worker]
        bookings = self._bookings[choice.worker]
        gate = self._gate_of(choice.worker)
        full_blocks = 0 if request.role == "decode" else request.tokens // settings.hash_tokens
        hashes = tuple(request.hashes[:full_blocks])
        bookings.book(request.id, request.tokens, hashes, choice.prefill_tokens, now)
        prefill_ahead = bookings.prefill_tokens(now) + bookings.others.as_of(now).prefill_tokens
        if not request.streamed:
            heapq.heappush(
                self._unseen_prefills, (now + prefill_ahead / gate.speeds.unstreamed_rate, request.id)
            )
        self._chooser.note_booked(request, decision)
        gate.charge(request, choice.prefill_tokens, now)
        segments = segments_of(hashes, settings.hash_tokens) if gate.thrashing.is_near else ()
        if segments:
            gate.note_use(worker.name, (), now)
            bookings.working_set.begin(segments)
            self._news.note_segments(worker.name, segments)
        self._reservations[request.id] = Reservation(
            id=request.id,
            worker=worker,
            bookings=bookings,
            gate=gate,
            tokens=request.tokens,
            hashes=hashes,
            segments=segments,
            tenant=request.tenant,
            priority=request.priority,
            may_be_queued=bookings.may_have_queue(now),
            session=request.session,
            is_streamed=request.streamed,
            predicted=choice.cached_tokens,
            recalled=decision.visit,
            remembered=self._remember(request, hashes, worker, now),
            booked_at=now,
            until=now + settings.reservation_seconds,
            prefill_ahead=prefill_ahead,
        )
        self._conversations.begin(request.session)
        return choice

    def _remember(self, request: Request, hashes: Hashes, worker: Worker, now: float) -> Sequence[Hashable]:
        """Take the prompt to be cached on the worker from now on, and return its keys among the conversations."""
        rank_is_known = worker.addressable or not self._roster.has_other_ranks(worker)
        if not (self.policy.guesses and rank_is_known) or request.role == "decode":
            return ()
        self._news.note_prefixes(worker.name, self._conversations.to_share(request))
        self._guesses.add(request.id, self._bookings[worker.name], hashes, now)
        return self._conversations.remember(request, worker.name)
