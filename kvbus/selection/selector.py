"""Picks workers and keeps account of what was sent to them. Times are seconds on any steady clock."""

import math
import random
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.selection.load import Account, Hashes, Prefixes
from kvbus.selection.policy import Candidate, Kv, Policy
from kvbus.selection.terms import Choice, Load, Matches, NoWorker, QueueFull, Request, Settings, Worker
from kvbus.selection.weighing import blur_ranks, guessed_tokens, weigh


class _Booking(NamedTuple):
    account: Account
    tokens: int
    hashes: Hashes
    until: float


class Selector:
    """For one thread, or one event loop."""

    def __init__(
        self, policy: Policy | None = None, settings: Settings | None = None, seed: int | None = None
    ) -> None:
        self.policy = policy or Kv()
        self.settings = settings or Settings()
        self.expired = 0
        """How many reservations were never released."""
        self._random = random.Random(seed)
        self._workers: dict[str, Worker] = {}
        self._accounts: dict[str, Account] = {}
        self._in_flight, self._guessed = Prefixes(), Prefixes()  # on any worker
        self._draining: set[str] = set()
        self._last_turn: dict[str, float] = {}
        self._turns = 0
        # Lifetimes are constant, so both are in order of expiry.
        self._reservations: OrderedDict[str, _Booking] = OrderedDict()
        self._guesses: OrderedDict[str, _Booking] = OrderedDict()
        self._waiting: dict[str, Request] = {}
        self._queue: list[tuple[float, str]] = []

    def set_workers(self, workers: Iterable[Worker]) -> None:
        """These are the workers now. One that leaves and returns keeps the reservations it still has."""
        self._workers = {worker.name: worker for worker in workers}
        self._accounts = {n: a for n, a in self._accounts.items() if n in self._workers or a.requests}
        self._last_turn = {n: turn for n, turn in self._last_turn.items() if n in self._workers}
        for name in sorted(self._workers.keys() - self._last_turn.keys()):
            self._last_turn[name] = -self._random.random()  # so that routers do not all start on one worker
            self._accounts.setdefault(name, Account(self.settings, self._in_flight, self._guessed))

    def drain(self, name: str, draining: bool = True) -> None:
        """Send nothing new to this worker, or to any rank of this instance, until told otherwise."""
        (self._draining.add if draining else self._draining.discard)(name)

    def is_draining(self, worker: str) -> bool:
        """Whether this worker, or its instance, is drained. An unknown worker is not."""
        return worker in self._workers and self._drains(self._workers[worker])

    def loads(self, now: float) -> dict[str, Load]:
        self._expire(now)
        loads = {}
        for name, worker in self._workers.items():
            account = self._accounts[name]
            prefill = round(account.prefill_tokens(now))
            loads[name] = Load(account.requests, prefill, account.decode_tokens, self._drains(worker))
        return loads

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def __contains__(self, request: str) -> bool:
        """Whether this id is reserved or waiting."""
        return request in self._reservations or request in self._waiting

    def select(self, request: Request, now: float) -> Choice:
        """Choose, and book nothing. Raises NoWorker."""
        self._expire(now)
        return self._choose(request, self._eligible(request), now)

    def reserve(self, request: Request, now: float, worker: str | None = None) -> Choice:
        """Choose, or take the worker given, and book the load however busy it is. Raises NoWorker."""
        self._check_new(request, now)
        eligible = self._eligible(request)
        if worker is not None and not (eligible := [one for one in eligible if one.name == worker]):
            raise NoWorker(f"the worker {worker!r} is unknown, draining or not allowed; select another")
        return self._book(request, eligible, now)

    def submit(self, request: Request, now: float) -> Choice | None:
        """As `reserve`, but None if the request has to wait for `admit`. Also raises QueueFull."""
        self._check_new(request, now)
        eligible = self._eligible(request)
        if self.settings.queue == "none":
            return self._book(request, eligible, now)
        free = self._free(eligible, now)
        if free and not any(self._suits(w, other) for other in self._waiting.values() for w in free):
            return self._book(request, free, now)
        if len(self._waiting) >= self.settings.queue_limit:
            raise QueueFull(f"every worker is busy and {len(self._waiting)} requests wait; try again later")
        work = 0.0
        if self.settings.queue == "least_work":
            best = max(c.cached_tokens for c in self._candidates(request, eligible, now))
            work = request.tokens - best
        self._waiting[request.id] = request
        insort(self._queue, (work, request.id), key=lambda place: place[0])
        return None

    def admit(self, now: float, rematch: Callable[[Request], Matches] | None = None) -> list[Choice]:
        """Reserve for the waiting requests that now have room. Call it whenever load may have fallen.

        `rematch` gives a request's matches afresh, since caches change while it waits.
        """
        self._expire(now)
        choices = []
        serving = (worker for worker in self._workers.values() if not self._drains(worker))
        free = self._free(serving, now) if self._waiting else []
        for place in list(self._queue) if free else ():
            request = self._waiting[place[1]]
            if suited := [worker for worker in free if self._suits(worker, request)]:
                fresh = replace(request, matches=rematch(request)) if rematch else request
                choices.append(self._book(fresh, suited, now))
                self._queue.remove(place)
                del self._waiting[request.id]
                if not (free := self._free(free, now)):
                    break
        return choices

    def prefill_complete(self, request: str, now: float) -> bool:
        """The first token has come. This and the next two give False if the id is unknown."""
        if known := self.renew(request, now):
            self._reservations[request].account.end_prefill(request, now)
        return known

    def renew(self, request: str, now: float) -> bool:
        """The request is still running, so its reservation's lifetime starts again."""
        self._expire(now)
        if booking := self._reservations.pop(request, None):
            self._reservations[request] = booking._replace(until=now + self.settings.reservation_seconds)
        return booking is not None

    def release(self, request: str, now: float, *, failed: bool = False) -> bool:
        """The request has ended, or stops waiting. If it `failed`, its prompt is not guessed to be cached."""
        self._expire(now)
        if failed:
            self._forget_guess(request)
        if self._waiting.pop(request, None):
            self._queue = [place for place in self._queue if place[1] != request]
            return True
        if booking := self._reservations.pop(request, None):
            booking.account.release(request, booking.tokens, booking.hashes, now)
        return booking is not None

    def _check_new(self, request: Request, now: float) -> None:
        self._expire(now)
        if request.id in self:
            raise KvbusError(f"the request id {request.id!r} is in use; release it, or give another")

    def _expire(self, now: float) -> None:
        while self._reservations and next(iter(self._reservations.values())).until <= now:
            request, booking = self._reservations.popitem(last=False)
            booking.account.release(request, booking.tokens, booking.hashes, now)
            self.expired += 1
        while self._guesses and next(iter(self._guesses.values())).until <= now:
            self._forget_guess(next(iter(self._guesses)))

    def _forget_guess(self, request: str) -> None:
        if guess := self._guesses.pop(request, None):
            guess.account.guesses.remove(guess.hashes)

    def _drains(self, worker: Worker) -> bool:
        return worker.name in self._draining or worker.instance in self._draining

    def _suits(self, worker: Worker, request: Request) -> bool:
        allowed = request.allowed is None or worker.name in request.allowed
        return allowed and worker.role == request.role and not self._drains(worker)

    def _eligible(self, request: Request) -> list[Worker]:
        if eligible := [worker for worker in self._workers.values() if self._suits(worker, request)]:
            return eligible
        raise NoWorker(f"no {request.role} worker can take the request; add one, or stop draining one")

    def _free(self, workers: Iterable[Worker], now: float) -> list[Worker]:
        settings = self.settings
        return [
            worker
            for worker in workers
            if (account := self._accounts[worker.name]).requests < (settings.busy_requests or math.inf)
            and account.prefill_tokens(now) < (settings.busy_prefill_tokens or math.inf)
            and account.decode_tokens < (settings.busy_decode_tokens or math.inf)
        ]

    def _candidates(self, request: Request, workers: Sequence[Worker], now: float) -> list[Candidate]:
        hashes, settings = tuple(request.hashes), self.settings
        # No worker shares more than the fleet does, and short prefixes are quick to look up.
        hashes = hashes[: max(self._in_flight.shared(hashes), self._guessed.shared(hashes))]
        hot = min(
            self._in_flight.shared(hashes, settings.hot_requests) * settings.hash_tokens, request.tokens
        )

        def weighed(worker: Worker) -> Candidate:
            return weigh(request, hashes, hot, worker, self._accounts[worker.name], settings, now)

        candidates = [weighed(worker) for worker in workers]
        if blind := {worker.instance for worker in workers if not worker.addressable}:
            # The engine may pick a rank that is not a candidate.
            others = self._workers.keys() - {worker.name for worker in workers}
            ranks = [w for w in self._workers.values() if w.name in others and w.instance in blind]
            blur_ranks(candidates + [weighed(rank) for rank in ranks])
        return candidates

    def _choose(self, request: Request, workers: Sequence[Worker], now: float) -> Choice:
        candidates = self._candidates(request, workers, now)
        costs = self.policy.costs(candidates)
        places = range(len(candidates))
        sampled = [cost for cost in costs if cost < math.inf] if self.settings.temperature else []
        if sampled and (high := max(sampled)) > (low := min(sampled)):
            odds = [math.exp((low - cost) / (high - low) / self.settings.temperature) for cost in costs]
            (best,) = self._random.choices(places, odds)
        else:
            best = min(places, key=lambda at: (costs[at], self._last_turn[workers[at].name]))
        chosen, name = candidates[best], workers[best].name
        self._turns += 1
        self._last_turn[name] = self._turns
        guessed = guessed_tokens(request, tuple(request.hashes), self._accounts[name], self.settings)
        prefill = round(chosen.prompt_tokens - chosen.cached_tokens)
        return Choice(request.id, name, chosen.match.remote, guessed, prefill, costs[best])

    def _book(self, request: Request, workers: Sequence[Worker], now: float) -> Choice:
        choice = self._choose(request, workers, now)
        settings, account = self.settings, self._accounts[choice.worker]
        whole = 0 if request.role == "decode" else request.tokens // settings.hash_tokens
        hashes = tuple(request.hashes[:whole])
        account.book(request.id, request.tokens, hashes, choice.prefill_tokens, now)
        booking = _Booking(account, request.tokens, hashes, now + settings.reservation_seconds)
        self._reservations[request.id] = booking
        worker = self._workers[choice.worker]
        ranks = (other for other in self._workers.values() if other.instance == worker.instance != "")
        alone = worker.addressable or all(other is worker for other in ranks)
        if self.policy.guesses and settings.guess_seconds and hashes and alone:
            self._forget_guess(request.id)
            self._guesses[request.id] = booking._replace(until=now + settings.guess_seconds)
            account.guesses.add(hashes)
        return choice
