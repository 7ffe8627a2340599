"""Takes each request through its life: waiting, reserved on a worker, and released."""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, get_args

from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.base.terms import MAY_BE_LOW, MOST_SHARED_PREFIXES, EngineLoad, Role
from kvbus.selection.bookings import Hashes, WorkerBookings
from kvbus.selection.cache_space import CacheSpace
from kvbus.selection.chooser import Chooser
from kvbus.selection.conversations import Conversations, Visit
from kvbus.selection.disaggregation import decode_holder, prompt_worker
from kvbus.selection.jobs import Job, can_serve
from kvbus.selection.policy import Kv, Policy
from kvbus.selection.queue import Waiter, WaitingQueue
from kvbus.selection.terms import Choice, Load, Matches, NoWorker, QueueFull, Request, Settings, Worker


class _Reservation(NamedTuple):
    """One request's booking on a worker, or the guess that its prompt is cached there."""

    bookings: WorkerBookings
    tokens: int
    hashes: Hashes
    until: float
    recalled: Visit | None = None  # the earlier visit whose prefix it was expected to find
    remembered: Sequence[Hashable] = ()  # its own keys among the conversations
    session: Hashable = None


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
        self.queue = WaitingQueue()
        self._workers: dict[str, Worker] = {}
        self._bookings: dict[str, WorkerBookings] = {}
        self._changed: dict[str, None] = {}  # the workers whose bookings have changed
        self._unshared: deque[tuple[str, tuple[int, int]]] = deque(
            maxlen=MOST_SHARED_PREFIXES
        )  # with their workers
        self._draining: set[str] = set()
        # Each kind has one lifetime, so insertion order is also the order of expiry.
        self._reservations: OrderedDict[str, _Reservation] = OrderedDict()
        self._guesses: OrderedDict[str, _Reservation] = OrderedDict()
        self._unseen_prefills: list[tuple[float, str]] = []  # a heap of when each is assumed to end
        self._space = CacheSpace(self.settings.cache_tokens)
        self._conversations = Conversations(
            self.settings.remembered_prefixes, self.settings.hash_tokens, self._space
        )
        self._chooser = Chooser(self.settings, self._space, self._conversations, seed)

    def set_workers(self, workers: Iterable[Worker]) -> None:
        """Replace the `workers`. One that leaves and returns keeps its reservations and drain state."""
        self._workers = {worker.name: worker for worker in workers}
        self._bookings = {n: a for n, a in self._bookings.items() if n in self._workers or a.requests}
        for name in self._workers.keys() - self._bookings.keys():
            on_change = partial(self._changed.__setitem__, name, None)
            self._bookings[name] = WorkerBookings(
                self.settings, self._chooser.in_flight, self._chooser.guessed, on_change
            )
        for name in self._changed.keys() - self._bookings.keys():
            del self._changed[name]
        self._chooser.set_workers(self._workers, self._bookings)
        self._space.set_workers(list(self._workers))
        self._conversations.set_workers(self._workers)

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
        if worker not in self._workers:
            return
        if load:
            self._bookings[worker].others.report(load, at)
            self._space.set_capacity(worker, load.capacity_tokens or 0)
        if stored_tokens is not None:
            self._space.report(worker, stored_tokens)

    def report_bookings(self, worker: str, router: Hashable, load: Load, now: float) -> None:
        """Take what another `router` has booked on the `worker`. It counts for 3 seconds, unless it is repeated."""
        if worker in self._workers:
            self._bookings[worker].others.note_router(router, load, now)
            self._chooser.note_other_router(now)
            if load.prefixes and self.policy.guesses:
                self._conversations.add(load.prefixes, worker)

    def changed_loads(self, now: float) -> dict[str, Load]:
        """As `loads`, but only for the workers whose bookings have changed since the last call."""
        self.expire(now)
        changed = {name: self._load_of(name, now) for name in self._changed if name in self._workers}
        for name, prefix in self._unshared:
            if load := changed.get(name):
                changed[name] = replace(load, prefixes=(*load.prefixes, prefix))
        self._changed.clear()
        self._unshared.clear()
        return changed

    def report_hit(self, request: str, prompt_tokens: int, cached_tokens: int) -> None:
        """Give the engine's figures for the request with this id, before it is released.

        If it was sent after its prefix and did not find it, the worker's older conversations are forgotten.
        """
        reservation = self._reservations.get(request)
        if reservation and (visit := reservation.recalled) and not visit.by_session:
            # The lengths here may be estimates, so shares are compared.
            expected = min(visit.tokens / max(reservation.tokens, 1), 1.0)
            if cached_tokens < prompt_tokens * expected / 2 - self.settings.hash_tokens:
                self._conversations.forget(visit.worker, up_to=visit)

    def forget(self, worker: str) -> None:
        """Record that the cache of the worker with this name is empty, as after a restart or a clear."""
        if worker in self._workers:
            self._conversations.forget(worker)
            self._space.clear(worker)
            bookings = self._bookings[worker]
            for request in [key for key, guess in self._guesses.items() if guess.bookings is bookings]:
                self._forget_guess(request)

    def drain(self, name: str, draining: bool = True) -> None:
        """Stop or resume sending new requests to a worker. Its present reservations are not affected.

        Args:
            name: A worker's name, or an instance's name for all its ranks. It need not be known yet.
            draining: False to resume.
        """
        (self._draining.add if draining else self._draining.discard)(name)

    def is_draining(self, worker: str) -> bool:
        """Whether this worker, or its instance, is drained. An unknown worker is not."""
        return worker in self._workers and self._is_drained(self._workers[worker])

    def loads(self, now: float) -> dict[str, Load]:
        """Return each worker's booked load at the time `now`, by name."""
        self.expire(now)
        return {name: self._load_of(name, now) for name in self._workers}

    @property
    def waiting(self) -> int:
        """How many requests are in the queue."""
        return len(self.queue)

    def __contains__(self, request: str) -> bool:
        """Whether this id is reserved or waiting."""
        return request in self._reservations or self.queue.find(request) is not None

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
        free = self._not_busy(self._able(replace(request, role="decode")), now)
        return decode_holder(self._chooser, self.policy, request, free, self.settings, now)

    def prompt_worker(self, request: Request, now: float) -> str:
        """Return the name of the aggregated or prefill worker that should compute the prompt of `request`.

        It is for a fleet with both kinds. A prefill worker also bears the cost of the best decode worker.
        Nothing is booked.

        Raises:
            NoWorker: Neither an aggregated worker nor a pair can take the request.
        """
        self.expire(now)
        able = {
            role: self._able(replace(request, role=role, whole_on_decode=False)) for role in get_args(Role)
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
        if worker not in self._workers:
            raise NoWorker(f"the worker {worker!r} is unknown; select another")
        return self._book(request, [self._workers[worker]], now)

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
        """As `reserve`, but with a queue, return None if `request` has to wait. `admit` books it later.

        It waits if every worker that could serve it is busy, or if a request that is already waiting could
        use one of the free ones.

        Raises:
            NoWorker: No worker can take the request.
            QueueFull: It would have to wait, and the queue is full.
            KvbusError: The request's id is already reserved or waiting.
        """
        if self.settings.queue == "none":
            return self.reserve(request, now)
        self._check_new(request, now)
        room = self.take_turn(Waiter(Job(request)), now)
        return self._book(request, room, now) if room else None

    def take_turn(self, waiter: Waiter, now: float) -> list[Worker]:
        """Return the workers on which the waiter's job may be booked now. If there are none, it is in the queue."""
        self.expire(now)
        job = waiter.job
        serving = self._serving()
        if room := self.queue.room_for(waiter, self._not_busy(serving, now)):
            self.queue.discard(waiter)
        elif not self.queue.has(waiter):
            if not (able := job.usable(serving)):
                raise _no_worker(job.request)
            if self.queue.asleep >= self.settings.queue_limit:
                raise QueueFull(f"every worker is busy and {len(self.queue)} requests wait; try again later")
            if self.settings.queue == "least_work":
                waiter.order = job.request.tokens - self._chooser.most_cached(
                    self.policy, job.request, able, now
                )
            self.queue.add(waiter)
        return room

    def wake_waiters(self, count: int, now: float) -> None:
        """Wake up to `count` more waiters, in order, if they may have room."""
        if self.queue:
            self.expire(now)
            self.queue.wake(self._not_busy(self._serving(), now), count)

    def admit(self, now: float, rematch: Callable[[Request], Matches] | None = None) -> list[Choice]:
        """Reserve workers for the waiting requests that now have room, and return the choices.

        Call this whenever load may have fallen.

        Args:
            now: The time.
            rematch: Returns a request's present matches, since caches change while it waits.
        """
        self.expire(now)
        choices = []
        free = self._not_busy(self._serving(), now) if self.queue else []
        for waiter in list(self.queue) if free else ():
            if room := waiter.job.usable(free):
                request = waiter.job.request
                fresh = replace(request, matches=rematch(request)) if rematch else request
                choices.append(self._book(fresh, room, now))
                self.queue.discard(waiter)
                if not (free := self._not_busy(free, now)):
                    break
        return choices

    def prefill_complete(self, request: str, now: float) -> bool:
        """Record that the request with this id has produced its first token, and renew its reservation.

        Return False if the id has no reservation.
        """
        if known := self.renew(request, now):
            self._reservations[request].bookings.end_prefill(request, now)
        return known

    def renew(self, request: str, now: float) -> bool:
        """Restart the lifetime of the reservation with this id. Return False if there is none."""
        self.expire(now)
        if reservation := self._reservations.pop(request, None):
            self._reservations[request] = reservation._replace(until=now + self.settings.reservation_seconds)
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
            self._forget_guess(request)
        if waiter := self.queue.find(request):
            self.queue.discard(waiter)
            waiter.was_released = True
            if waiter.wake:
                waiter.wake()
            return True
        if reservation := self._reservations.pop(request, None):
            reservation.bookings.release(request, reservation.tokens, reservation.hashes, now)
            self._conversations.end(reservation.session)
            if failed:
                self._conversations.undo(reservation.remembered)
        return reservation is not None

    def _load_of(self, worker: str, now: float) -> Load:
        bookings = self._bookings[worker]
        prefill = max(round(bookings.prefill_tokens(now)), 0)
        return Load(
            bookings.requests, prefill, bookings.decode_tokens, self._is_drained(self._workers[worker])
        )

    def _check_new(self, request: Request, now: float) -> None:
        self.expire(now)
        if request.id in self:
            raise KvbusError(f"the request id {request.id!r} is in use; release it, or give another")

    def expire(self, now: float) -> None:
        """End whatever has run out by `now`. Every method that is given the time does so first."""
        while self._reservations and next(iter(self._reservations.values())).until <= now:
            request, reservation = self._reservations.popitem(last=False)
            reservation.bookings.release(request, reservation.tokens, reservation.hashes, now)
            self._conversations.end(reservation.session)
            self.expired += 1
        while self._guesses and next(iter(self._guesses.values())).until <= now:
            self._forget_guess(next(iter(self._guesses)))
        while self._unseen_prefills and self._unseen_prefills[0][0] <= now:
            request = heapq.heappop(self._unseen_prefills)[1]
            if request in self._reservations:
                self._reservations[request].bookings.end_prefill(request, now)

    def _forget_guess(self, request: str) -> None:
        if guess := self._guesses.pop(request, None):
            guess.bookings.guesses.remove(guess.hashes)

    def _is_drained(self, worker: Worker) -> bool:
        return worker.name in self._draining or worker.instance in self._draining

    def _serving(self) -> list[Worker]:
        workers = self._workers.values()
        return (
            [worker for worker in workers if not self._is_drained(worker)]
            if self._draining
            else list(workers)
        )

    def _able(self, request: Request) -> list[Worker]:
        return [worker for worker in self._serving() if can_serve(worker, request)]

    def _eligible(self, request: Request) -> list[Worker]:
        if eligible := self._able(request):
            return eligible
        raise _no_worker(request)

    def _not_busy(self, workers: Iterable[Worker], now: float) -> list[Worker]:
        settings = self.settings
        return [
            worker
            for worker in workers
            if (bookings := self._bookings[worker.name]).requests < (settings.busy_requests or math.inf)
            and bookings.prefill_tokens(now) < (settings.busy_prefill_tokens or math.inf)
            and bookings.decode_tokens < (settings.busy_decode_tokens or math.inf)
        ]

    def _book(self, request: Request, workers: Sequence[Worker], now: float) -> Choice:
        decision = self._chooser.choose(self.policy, request, workers, now)
        settings, choice = self.settings, decision.choice
        bookings = self._bookings[choice.worker]
        full_blocks = 0 if request.role == "decode" else request.tokens // settings.hash_tokens
        hashes = tuple(request.hashes[:full_blocks])
        bookings.book(request.id, request.tokens, hashes, choice.prefill_tokens, now)
        if not request.streamed:
            seconds = bookings.prefill_tokens(now) / settings.unstreamed_tokens_per_second
            heapq.heappush(self._unseen_prefills, (now + seconds, request.id))
        self._chooser.note_booked(request, decision)
        worker = self._workers[choice.worker]
        ranks = (other for other in self._workers.values() if other.instance == worker.instance != "")
        rank_is_known = worker.addressable or all(other is worker for other in ranks)
        may_guess = self.policy.guesses and rank_is_known and request.role != "decode"
        keys = self._conversations.remember(request, worker.name) if may_guess else ()
        if may_guess:
            shared = self._conversations.to_share(request, with_hashes=worker.accuracy in MAY_BE_LOW)
            self._unshared.extend((worker.name, prefix) for prefix in shared)
        until = now + settings.reservation_seconds
        reservation = self._reservations[request.id] = _Reservation(
            bookings, request.tokens, hashes, until, decision.visit, keys, request.session
        )
        self._conversations.begin(request.session)
        if may_guess and settings.guess_seconds and hashes:
            self._forget_guess(request.id)
            self._guesses[request.id] = reservation._replace(until=now + settings.guess_seconds)
            bookings.guesses.add(hashes)
        return choice


def _no_worker(request: Request) -> NoWorker:
    return NoWorker(f"no {request.role} worker can take the request; add one, or stop draining one")
