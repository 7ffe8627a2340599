"""Makes one choice: it describes each worker to the policy, and takes the one with the lowest cost."""

import math
import random
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvbus.base.terms import MAY_BE_LOW
from kvbus.selection.bookings import Hashes, PrefixCounter, WorkerBookings
from kvbus.selection.cache_space import CacheSpace, CommonPrefixes
from kvbus.selection.candidates import (
    add_others_load,
    average_unaddressable_ranks,
    guessed_tokens,
    make_candidate,
)
from kvbus.selection.conversations import Conversations, Visit
from kvbus.selection.jobs import longest_match, matched_tokens
from kvbus.selection.policy import Candidate, Kv, LeastLoaded, Policy, RoundRobin
from kvbus.selection.reports import ALONE_AFTER
from kvbus.selection.roster import Roster
from kvbus.selection.terms import Choice, Request, Settings, Worker

if TYPE_CHECKING:
    from kvbus.selection.shortlist import LoadTable, Shortlist

_MOST_COMPARED = 32  # workers; of more, these policies see only a shortlist
_ESTIMATED = (Kv, LeastLoaded, RoundRobin)
_NEAREST_GUESSES = 4
_BLUR = 0.1  # the most by which a pressure is changed at random while there are other routers
_NEWEST_SHARE = 0.05  # of a moving mean


class Decision(NamedTuple):
    """A choice, with what it was based on."""

    choice: Choice
    visit: Visit | None  # the conversation's earlier visit, if that was to the chosen worker
    candidates: Sequence[Candidate]


class Chooser:
    """Reads the bookings, the cache space and the conversations that a selector keeps. It books nothing.

    Attributes:
        in_flight: The prompts that are reserved on any worker.
        guessed: The prompts that are assumed to be cached on any worker.
    """

    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        space: CacheSpace,
        conversations: Conversations,
        seed: int | None,
    ) -> None:
        self.in_flight, self.guessed = PrefixCounter(), PrefixCounter()
        self._settings, self._space, self._conversations = settings, space, conversations
        self._random = random.Random(seed)
        self._roster = roster
        self._bookings: Mapping[str, WorkerBookings] = {}
        self._table: LoadTable | None = None
        self._all_addressable = True
        self._any_errs_low = False
        self._common = CommonPrefixes()
        self._last_chosen: dict[str, float] = {}
        self._choices_made = 0
        self._alone_from = -math.inf
        self._other_routers: OrderedDict[Hashable, float] = OrderedDict()  # when each was last heard
        self._usual_prefill = 0.0  # a moving mean, in tokens

    def set_workers(self, bookings: Mapping[str, WorkerBookings]) -> None:
        """Call this when the roster's workers have changed."""
        workers, self._bookings = self._roster.workers, bookings
        self._table = None
        self._all_addressable = all(worker.addressable for worker in workers.values())
        self._any_errs_low = any(worker.accuracy in MAY_BE_LOW for worker in workers.values())
        self._last_chosen = {name: turn for name, turn in self._last_chosen.items() if name in workers}
        for name in sorted(workers.keys() - self._last_chosen.keys()):
            self._last_chosen[name] = -self._random.random()  # so that routers do not all start on one worker

    def note_change(self, worker: str) -> None:
        """Its load or its cache space has changed."""
        if self._table:
            self._table.changed.add(worker)

    def catch_up(self, now: float) -> None:
        """Take in those changes, which the next choice would otherwise have to."""
        if self._table:
            self._table.update(now)

    def note_other_router(self, router: Hashable, now: float) -> None:
        self._alone_from = now + ALONE_AFTER
        self._other_routers.pop(router, None)
        self._other_routers[router] = now

    def other_routers(self, now: float) -> Collection[Hashable]:
        while self._other_routers and next(iter(self._other_routers.values())) + ALONE_AFTER < now:
            self._other_routers.popitem(last=False)
        return self._other_routers

    def routers(self, now: float) -> int:
        return 1 + len(self.other_routers(now))

    def note_chosen(self, worker: str) -> None:
        self._choices_made += 1
        self._last_chosen[worker] = self._choices_made
        self.note_change(worker)

    def last_turn(self, worker: str) -> float:
        """Among workers of equal cost, the one with the lowest of these is chosen."""
        return self._last_chosen[worker]

    def note_booked(self, request: Request, decision: Decision) -> None:
        """Learn from a decision that was acted on."""
        choice = decision.choice
        self.note_chosen(choice.worker)
        self._usual_prefill += _NEWEST_SHARE * (choice.prefill_tokens - self._usual_prefill)
        self._space.book(choice.worker, choice.prefill_tokens)
        if blocks := self._best_match(request, decision.candidates):
            self._common.note_match(request.hashes[blocks - 1])

    def choose(
        self,
        policy: Policy,
        request: Request,
        workers: Sequence[Worker],
        now: float,
        held: Mapping[str, int] | None = None,
    ) -> Decision:
        """`held` counts the requests that wait in the router for each worker."""
        visit = self._recall(policy, request)
        held = held or {}
        shortlist = None
        if len(workers) > _MOST_COMPARED and self._can_estimate(policy):
            shortlist = self._shortlist(policy, request, workers, visit, held, now)
            workers = shortlist.workers
        candidates = self._candidates(request, workers, visit, shortlist, now)
        for candidate in candidates if held else ():
            candidate.requests += held.get(candidate.worker.name, 0)
        costs = policy.costs(candidates)
        best = self._pick(costs, workers)
        chosen, name = candidates[best], workers[best].name
        guessed = guessed_tokens(request, tuple(request.hashes), self._bookings[name], self._settings)
        if visit := visit if visit and visit.worker == name else None:
            guessed = max(guessed, min(visit.tokens, request.tokens))
        prefill = round(chosen.prompt_tokens - chosen.cached_tokens)
        choice = Choice(request.id, name, chosen.match.remote, guessed, prefill, costs[best])
        return Decision(choice, visit, candidates)

    def _pick(self, costs: Sequence[float], workers: Sequence[Worker]) -> int:
        places, temperature = range(len(workers)), self._settings.temperature
        sampled = [cost for cost in costs if cost < math.inf] if temperature else []
        if sampled and (high := max(sampled)) > (low := min(sampled)):
            odds = [math.exp((low - cost) / (high - low) / temperature) for cost in costs]
            return self._random.choices(places, odds)[0]
        return min(places, key=lambda at: (costs[at], self._last_chosen[workers[at].name]))

    def _recall(self, policy: Policy, request: Request) -> Visit | None:
        """Find where the request's conversation went before, if the index may not show that."""
        if not policy.guesses or request.role == "decode":
            return None
        recall = self._conversations.recall
        visit = None if request.is_seen_by_index else recall(reversed(request.turns))
        if not visit and self._any_errs_low:
            visit = recall(reversed(request.hashes))
            if visit and self._roster.workers[visit.worker].accuracy not in MAY_BE_LOW:
                visit = None
        named = self._conversations.recall_session(request.session)
        if not named or _is_cached_elsewhere(request, named.worker):
            return visit
        named = named._replace(by_session=True)
        # A session's last request may have been a short aside, such as one for a title.
        return visit if visit and (visit.number == named.number or visit.tokens >= named.tokens) else named

    def _can_estimate(self, policy: Policy) -> bool:
        # Another policy, even a subclass, may look for anything, and sampling may pick any worker. Where an engine
        # picks the rank, a worker's cost depends on the other ranks too.
        return type(policy) in _ESTIMATED and not self._settings.temperature and self._all_addressable

    def _shortlist(
        self,
        policy: Policy,
        request: Request,
        workers: Sequence[Worker],
        visit: Visit | None,
        held: Mapping[str, int],
        now: float,
    ) -> "Shortlist":
        if not self._table:
            # It is imported here so that only large fleets load NumPy.
            from kvbus.selection.shortlist import LoadTable

            self._table = LoadTable(
                self._roster.workers, self._bookings, self._space, self._last_chosen, self._settings
            )
        self._table.update(now)
        hashes = tuple(request.hashes)
        guessed = {
            name: guessed_tokens(request, hashes, self._bookings[name], self._settings)
            for name in self.guessed.nearest_workers(hashes, _NEAREST_GUESSES)
            if name in self._roster.workers
        }
        if visit:
            guessed[visit.worker] = max(guessed.get(visit.worker, 0), visit.tokens)
        return self._table.shortlist(
            policy, request, workers, guessed=guessed, held=held, usual_prefill=self._usual_prefill
        )

    def _candidates(
        self,
        request: Request,
        workers: Sequence[Worker],
        visit: Visit | None,
        shortlist: "Shortlist | None",
        now: float,
    ) -> list[Candidate]:
        hashes, settings = tuple(request.hashes), self._settings
        # No worker shares more of the prompt than the whole fleet does, and shorter lookups are faster.
        hashes = hashes[: max(self.in_flight.shared(hashes), self.guessed.shared(hashes))]

        def candidate_for(worker: Worker) -> Candidate:
            bookings = self._bookings[worker.name]
            remembered = visit.tokens if visit and visit.worker == worker.name else 0
            candidate = make_candidate(request, hashes, remembered, worker, bookings, settings, now)
            add_others_load(candidate, request.role, bookings.others, self._usual_prefill, now)
            return candidate

        candidates = [candidate_for(worker) for worker in workers]
        if request.role != "decode":
            blocks = self._best_match(request, candidates)
            is_common = blocks and request.hashes[blocks - 1] in self._common
            common = blocks * settings.hash_tokens if is_common else 0
            hot = self._hot_tokens(request, hashes, candidates, shortlist)
            names = [worker.name for worker in workers]
            pressures = self._space.pressures(names, shortlist.recent_fill if shortlist else None)
            if now < self._alone_from:  # routers that choose at the same moment must not all choose alike
                pressures = [each * self._random.uniform(1 - _BLUR, 1 + _BLUR) for each in pressures]
            for candidate, pressure in zip(candidates, pressures, strict=True):
                candidate.common_tokens, candidate.pressure = common, pressure
                candidate.hot_tokens = hot if request.role == "aggregated" else 0
        if unaddressable := {worker.instance for worker in workers if not worker.addressable}:
            # The engine may pick a rank that is not a candidate, so those ranks count in the mean too.
            described = {worker.name for worker in workers}
            ranks = [
                w
                for instance in unaddressable
                for w in self._roster.ranks_of(instance)
                if w.name not in described
            ]
            average_unaddressable_ranks(candidates + [candidate_for(rank) for rank in ranks])
        return candidates

    def _hot_tokens(
        self, request: Request, hashes: Hashes, candidates: Sequence[Candidate], shortlist: "Shortlist | None"
    ) -> int:
        """The length of the prefix that should be copied to another worker, as too many requests share it."""
        if not (blocks := self.in_flight.shared(hashes, self._settings.hot_requests)):
            return 0
        tokens = min(blocks * self._settings.hash_tokens, request.tokens)
        enough = tokens - self._settings.hash_tokens
        if shortlist:
            workers = len(shortlist.cached_tokens)
            holders = int((shortlist.cached_tokens >= enough).sum())
            in_flight = shortlist.in_flight
        else:
            workers = len(candidates)
            holders = sum(each.cached_tokens >= enough for each in candidates)
            in_flight = sum(self._bookings[each.worker.name].requests for each in candidates)
        # If other prefixes keep the other workers just as busy, a copy relieves nobody.
        workers_worth = workers * self.in_flight.count(hashes[:blocks]) / max(in_flight, 1)
        return tokens if workers_worth > holders + 0.5 else 0

    def _best_match(self, request: Request, candidates: Sequence[Candidate]) -> int:
        """Return how many of the request's hashes the best of the candidates has."""
        tokens = max(max(candidate.match.remote, candidate.cached_tokens) for candidate in candidates)
        return min(int(tokens) // self._settings.hash_tokens, len(request.hashes))


def _is_cached_elsewhere(request: Request, worker: str) -> bool:
    """Whether another worker has most of the prompt, and more than this one. Conversations may share a session."""
    return longest_match(request.matches) > max(
        matched_tokens(request.matches.get(worker, 0)), request.tokens // 2
    )
