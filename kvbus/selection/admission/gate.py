"""The rules by which one model's requests are held."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvbus.base.terms import EngineLoad
from kvbus.selection.admission.queue import ModelQueue
from kvbus.selection.admission.thrashing import Thrashing
from kvbus.selection.admission.waiter import Need, Waiter
from kvbus.selection.bookings import WorkerBookings
from kvbus.selection.cache_space import CacheSpace
from kvbus.selection.candidates import credited_tokens
from kvbus.selection.chooser import Chooser
from kvbus.selection.jobs import longest_match
from kvbus.selection.policy import Candidate, Policy
from kvbus.selection.speeds import Speeds
from kvbus.selection.terms import Request, Settings, WaitReason, Worker
from kvbus.selection.working_set import Segments

_MOSTLY = 0.5  # of a prompt
_MOST_EVICTED = 0.25  # of a prompt, beyond which its conversation has lost its place in the cache
_PATIENCE = 100.0  # a request lets shorter ones pass for this many times its own prefill
_KEPT_FOR = 15.0  # seconds after its answer for which a conversation keeps its cache space
_FILL = 0.5  # of a cache, as the conversations in it will grow
_IDLE_FILL = 0.7  # of the cache of a worker that has nothing else to do
_FEW_IN_FLIGHT = 3.0  # on each worker; with fewer, computing a prompt again delays hardly any other request
_ORDER_LASTS = 600.0  # seconds after a tenant or a priority was last seen


class Gate:
    """Says what each request must wait for, and which workers have room for it.

    Attributes:
        now: The time at which the queue is being looked at.
        workers: Those of the model that are not drained, by name.
        prompt_workers: The names of those that compute prompts.
    """

    def __init__(
        self, settings: Settings, bookings: Mapping[str, WorkerBookings], space: CacheSpace, chooser: Chooser
    ) -> None:
        self.now = 0.0
        self.workers: dict[str, Worker] = {}
        self.prompt_workers: list[str] = []
        self.queue = ModelQueue(self._room_in_turn)
        self.thrashing = Thrashing()
        self.speeds = Speeds(settings)
        self._order_matters_until = -math.inf
        self._limited: set[str] = set()  # the workers whose engine's limit is known
        self._settings = settings
        self._bookings = bookings
        self._space = space
        self._chooser = chooser

    @property
    def may_hold(self) -> bool:
        has_cause = self._settings.has_limits or self._limited or self.thrashing.is_on or self.queue
        return bool(has_cause) and self._settings.queue != "none"

    def is_open_to(self, workers: Sequence[Worker]) -> bool:
        """Whether any request could go to any of these workers at once."""
        return not (self.queue or self.thrashing.is_on) and all(map(self._is_free, workers))

    def report(self, worker: str, load: EngineLoad, at: float) -> None:
        bookings = self._bookings[worker]
        in_flight = self._in_flight(worker, at)
        bookings.engine_limit.report(load, in_flight, at, order_matters=at < self._order_matters_until)
        if bookings.engine_limit.requests < math.inf:
            self._limited.add(worker)
        else:
            self._limited.discard(worker)

    def tick(self, now: float) -> None:
        self.now = now
        in_flight = self._mean_in_flight() if self.thrashing.is_near else 0.0
        self.thrashing.update(now, in_flight, is_holding=bool(self.queue))
        self.queue.expire(now)

    def note_arrival(self, request: Request, now: float) -> None:
        self.thrashing.note_prompt(request.tokens)
        if request.tenant is not None or request.priority:
            self._order_matters_until = now + _ORDER_LASTS

    def note_eviction(self, tokens: float, pause: float, now: float) -> None:
        """A conversation has come back after this many seconds, and so much of its prompt was evicted meanwhile."""
        if tokens > 0:
            # Each router sees only its own part of the requests.
            share = self._chooser.routers(now) / max(len(self.prompt_workers), 1)
            self.thrashing.note_waste(tokens * share / self.speeds.prefill_rate, pause)

    def note_use(self, worker: str, segments: Segments, now: float) -> None:
        """Another router has begun or ended a request with these segments."""
        working_set = self._bookings[worker].working_set
        working_set.touch(segments, now)
        working_set.tokens(now - _KEPT_FOR)

    def charge(self, request: Request, prefill_tokens: int, now: float) -> None:
        if request.role != "decode":  # its prefill leg pays
            self.queue.charge(request, prefill_tokens / self.speeds.prefill_rate, now)

    def free(self, workers: Sequence[Worker]) -> list[Worker]:
        """Those that have reached neither the operator's limits nor their engine's."""
        return list(filter(self._is_free, workers))

    def need_of(self, waiter: Waiter, able: Sequence[Worker], policy: Policy) -> Need:
        """Decide what the waiter is to wait for, out of the workers that are `able` to serve it."""
        names = frozenset(worker.name for worker in able)
        if waiter.is_overdue or not able:
            return Need("overdue" if waiter.is_overdue else "cold", names)
        request = waiter.job.request
        prompt_workers = [worker for worker in able if worker.role != "decode"] or able
        if prompt_workers[0].role == prompt_workers[-1].role == "prefill":
            request = replace(request, role="prefill")
        # Those that wait for a worker are load on it, but not for one that is ahead of them.
        held = {} if waiter.need else self.queue.waiting_for_own_worker()
        decision = self._chooser.choose(policy, request, prompt_workers, self.now, held)
        best = max(decision.candidates, key=lambda each: each.cached_tokens)
        if not waiter.need:
            waiter.order = self._order(request.tokens - best.cached_tokens)
        elif waiter.need.kind == "cached":
            self.note_eviction(waiter.matched_tokens - longest_match(request.matches), 0.0, self.now)
        waiter.matched_tokens = longest_match(request.matches)
        chosen = next(each for each in decision.candidates if each.worker.name == decision.choice.worker)
        if self.thrashing.is_on and best.cached_tokens > best.hot_tokens and not _is_mostly_cached(chosen):
            chosen = best
        if self.thrashing.is_on and not (
            request.hashes or request.turns
        ):  # nothing shows that it needs new space
            return Need("cached", names)
        # If such conversations went on, they would evict others in turn, and the working set would never shrink.
        if self.thrashing.is_on and waiter.evicted_tokens > _MOST_EVICTED * request.tokens:
            return Need("cold", names)
        if not (policy.guesses and _is_mostly_cached(chosen)) or self._gives_way_to_limits(waiter, able):
            return Need("cold", names)
        enough = chosen.cached_tokens - self._settings.hash_tokens
        cached = {each.worker.name: each.cached_tokens for each in decision.candidates}
        for name in request.matches.keys() - cached.keys():  # in a large fleet, not all are candidates
            cached[name] = credited_tokens(request.matches[name], self._settings)
        return Need(
            "cached", names - {each.name for each in prompt_workers if cached.get(each.name, 0) < enough}
        )

    def room_for(self, waiter: Waiter, need: Need) -> tuple[Sequence[Worker], WaitReason]:
        """Return the workers that could take the waiter now, and why it waits if there are none."""
        job = waiter.job
        workers = [self.workers[name] for name in need.workers if name in self.workers]
        if need.kind == "overdue" and self.now >= self._order_matters_until:
            # With tenants or priorities, this would only put a backlog in the engines, ahead of all later requests.
            within_limits = [each for each in workers if not self._bookings[each.name].is_busy(self.now)]
            return job.usable(within_limits), "busy"
        free = job.usable(self.free(workers))
        if need.kind == "cached" and len(workers) < len(self.workers):
            return free, "own_worker"
        if not (free and need.kind == "cold" and self._is_short_of_space()):
            return free, "busy"
        return job.usable([worker for worker in free if self._has_space(worker, waiter)]), "cache_space"

    def _room_in_turn(self, waiter: Waiter) -> list[str]:
        assert waiter.need
        return [worker.name for worker in self.room_for(waiter, waiter.need)[0]]

    def _order(self, uncached_tokens: float) -> float:
        match self._settings.queue:
            case "least_work":
                return uncached_tokens
            case "first_come":
                return self.now
        return self.now + _PATIENCE * uncached_tokens / self.speeds.prefill_rate

    def _gives_way_to_limits(self, waiter: Waiter, able: Sequence[Worker]) -> bool:
        """With an operator's limits, a request begins to wait only when every worker has reached them."""
        if not self._settings.has_limits or self.thrashing.is_on or waiter.need:
            return False
        return bool(waiter.job.usable(self.free(able)))

    def _is_short_of_space(self) -> bool:
        return self.thrashing.is_on and self._mean_in_flight() >= _FEW_IN_FLIGHT

    def _mean_in_flight(self) -> float:
        workers = self.prompt_workers
        return sum(self._in_flight(worker, self.now) for worker in workers) / max(len(workers), 1)

    def _in_flight(self, worker: str, now: float) -> float:
        bookings = self._bookings[worker]
        return bookings.requests + bookings.others.as_of(now).requests

    def _is_free(self, worker: Worker) -> bool:
        if self._settings.has_limits and self._bookings[worker.name].is_busy(self.now):
            return False
        return worker.name not in self._limited or not self._is_engine_full(worker.name)

    def _is_engine_full(self, worker: str) -> bool:
        bookings = self._bookings[worker]
        limit = bookings.engine_limit
        if self._in_flight(worker, self.now) < limit.requests:
            return False
        # Whoever else fills the engine, this router has its part of it. And first tokens show sooner than any report
        # that the engine's queue has emptied.
        senders = 1 + bookings.others.senders(self.now)
        return bookings.requests * senders >= limit.requests and bookings.not_begun * senders >= limit.spare

    def _has_space(self, worker: Worker, waiter: Waiter) -> bool:
        if worker.role == "decode":
            return True
        bookings = self._bookings[worker.name]
        others = bookings.others.as_of(self.now)
        request = waiter.job.request
        match = request.matches.get(worker.name, 0)
        added = request.tokens - (match if isinstance(match, int) else match.gpu)
        is_idle = bookings.requests + others.requests < 1
        running = bookings.decode_tokens + others.decode_tokens
        used = max(bookings.working_set.tokens(self.now - _KEPT_FOR), running)
        fill = _IDLE_FILL if is_idle else _FILL
        return not used or used + added <= fill * self._space.capacity(worker.name)


def _is_mostly_cached(candidate: Candidate) -> bool:
    return candidate.cached_tokens > _MOSTLY * candidate.prompt_tokens
