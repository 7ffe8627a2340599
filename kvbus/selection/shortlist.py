"""Finds the few workers of a large fleet that are worth describing to the policy.

Describing a worker takes the interpreter some microseconds, which a request cannot spend on each of a thousand. So
every worker's load is kept in a table, from which NumPy estimates all their costs at once. The policy then compares
the best of them exactly, as it would in a small fleet.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvbus.base.terms import MAY_BE_HIGH
from kvbus.selection.bookings import WorkerBookings
from kvbus.selection.cache_space import SLACK, CacheSpace
from kvbus.selection.candidates import credited_tokens
from kvbus.selection.policy import Kv, LeastLoaded, Policy
from kvbus.selection.terms import Request, Settings, Worker

Column: TypeAlias = NDArray[np.float64]
"""A figure for each worker."""
_Rows: TypeAlias = NDArray[np.intp]

_BEST = 4  # workers that are kept for each estimate
_FADING_LASTS = 0.25  # seconds for which a load that falls with time is taken to stay as it was
_MOST_KEPT_ROWS = 64
# A worker's estimate is lower by this much for each choice since its last, so that equal workers take turns.
_TURN = 1e-6
_MOST_TURNS = 1e6


class Shortlist(NamedTuple):
    """Some of the workers that could take a request, and what the policy must know of them all.

    Attributes:
        workers: Those to describe to the policy.
        cached_tokens: What each of them all has of the prompt.
        in_flight: The requests that this router has booked on them all.
        recent_fill: As `CacheSpace.recent_fill`, of them all.
    """

    workers: Sequence[Worker]
    cached_tokens: Column
    in_flight: float
    recent_fill: float


class _Loads(NamedTuple):
    """As the fields of `Candidate`, for the workers that could take one request."""

    prompt_tokens: int
    prefill_tokens: Column
    decode_tokens: Column
    requests: Column
    pressure: Column
    decode_scale: float


class LoadTable:
    """One row for each worker. Make a new one when the workers change.

    Attributes:
        changed: The names of the workers whose rows are out of date.
    """

    def __init__(
        self,
        workers: Mapping[str, Worker],
        bookings: Mapping[str, WorkerBookings],
        space: CacheSpace,
        last_chosen: Mapping[str, float],
        settings: Settings,
    ) -> None:
        self.changed = set(workers)
        self._bookings = bookings
        self._space = space
        self._last_chosen = last_chosen
        self._settings = settings
        self._row_of = {name: row for row, name in enumerate(workers)}
        self._figures = np.zeros((8, len(workers)))
        self._trust = np.array(
            [settings.doubt_credit if worker.accuracy in MAY_BE_HIGH else 1.0 for worker in workers.values()]
        )
        self._fading: set[str] = set()
        self._fading_due = 0.0
        self._scale = space.scale
        self._kept_rows: dict[int, tuple[Sequence[Worker], _Rows]] = {}  # by the id of the workers' tuple

    def update(self, now: float) -> None:
        if self._space.scale < self._scale:  # it has been reset, along with every worker's writes
            self.changed.update(self._row_of)
        self._scale = self._space.scale
        if now >= self._fading_due:
            self._fading_due = now + _FADING_LASTS
            self.changed |= self._fading
        for name in self.changed:
            if name in self._row_of:  # one that has left may still have requests
                self._write_row(name, now)
        self.changed.clear()

    def shortlist(
        self,
        policy: Policy,
        request: Request,
        workers: Sequence[Worker],
        *,
        guessed: Mapping[str, int],
        held: Mapping[str, int],
        usual_prefill: float,
    ) -> Shortlist:
        """Call `update` first. `guessed` has tokens that the index does not show, and `held` requests that wait."""
        rows = self._rows_of(workers)
        prefill, waiting, decode, requests, own, recent, capacity, turn = self._figures.take(rows, axis=1)
        capacity[capacity == 0] = self._space.usual_capacity
        recent /= self._scale
        recent_fill = float(recent.sum() / capacity.sum())
        if held:
            requests += self._spread(held).take(rows)
        nothing = np.zeros(len(rows))
        role = request.role
        loads = _Loads(
            prompt_tokens=0 if role == "decode" else request.tokens,
            prefill_tokens=nothing if role == "decode" else prefill + waiting * usual_prefill,
            decode_tokens=nothing if role == "prefill" else decode,
            requests=requests if role == "aggregated" else nothing,
            pressure=(SLACK + recent / capacity) / (SLACK + recent_fill),
            decode_scale=self._bookings[workers[0].name].speeds.decode_scale if role == "aggregated" else 1.0,
        )
        cached = nothing if role == "decode" else self._cached_tokens(request, guessed).take(rows)
        turns = _TURN * np.maximum(turn - turn.max(), -_MOST_TURNS)
        places = sorted(_most_promising(policy, loads, cached, turns))
        return Shortlist([workers[place] for place in places], cached, float(own.sum()), recent_fill)

    def _write_row(self, name: str, now: float) -> None:
        bookings = self._bookings[name]
        others = bookings.others.as_of(now)
        writes = self._space.workers[name]
        prefill = bookings.prefill_tokens(now) + others.prefill_tokens
        self._figures[:, self._row_of[name]] = (
            prefill,
            others.waiting,
            bookings.decode_tokens + others.decode_tokens,
            bookings.requests + others.requests,
            bookings.requests,
            writes.recent,
            writes.capacity,
            self._last_chosen[name],
        )
        (self._fading.add if prefill or others.requests else self._fading.discard)(name)

    def _rows_of(self, workers: Sequence[Worker]) -> _Rows:
        if kept := self._kept_rows.get(id(workers)):
            return kept[1]
        rows = np.array([self._row_of[worker.name] for worker in workers], np.intp)
        if isinstance(workers, tuple):  # the roster gives the same one again and again
            if len(self._kept_rows) >= _MOST_KEPT_ROWS:
                self._kept_rows.clear()
            self._kept_rows[id(workers)] = workers, rows
        return rows

    def _cached_tokens(self, request: Request, guessed: Mapping[str, int]) -> Column:
        matches = request.matches
        # The many workers that share a system prompt have one and the same match.
        credits = {match: credited_tokens(match, self._settings) for match in set(matches.values())}
        column = self._spread(matches, list(map(credits.__getitem__, matches.values())))
        column *= self._trust
        if guessed:
            np.maximum(column, self._spread(guessed), out=column)
        np.minimum(column, request.tokens, out=column)
        return column

    def _spread(self, by_name: Mapping[str, object], figures: Sequence[float] | None = None) -> Column:
        """Put each of the `figures`, or else of the values, in its worker's row. Unknown workers are left out."""
        unknown = len(self._row_of)
        column = np.zeros(unknown + 1)
        rows = np.fromiter(map(self._row_of.get, by_name, repeat(unknown)), np.intp, len(by_name))
        column[rows] = np.fromiter(figures or by_name.values(), np.float64, len(by_name))
        return column[:unknown]


def _most_promising(policy: Policy, loads: _Loads, cached: Column, turns: Column) -> set[int]:
    """The places of the workers that may have the lowest cost, and of those on which the others' costs depend."""
    places = _lowest(_estimate(policy, loads, cached) + turns)
    if most := cached.max():
        # It may be cheap to copy a prefix that many requests share, and then the cache counts for less or nothing.
        places |= _lowest(_estimate(policy, loads, np.full_like(cached, most)) + turns)
        places.add(int(loads.pressure.argmin()))
        places.add(int(np.where(cached == most, loads.pressure, np.inf).argmin()))
    places.add(int((loads.requests + turns).argmin()))
    places.add(int((loads.decode_tokens + turns).argmin()))
    return places


def _lowest(costs: Column) -> set[int]:
    return set(costs.argpartition(_BEST)[:_BEST].tolist())


def _estimate(policy: Policy, loads: _Loads, cached: Column) -> Column:
    """The policy's costs, but for what it makes of shared prefixes."""
    missed = loads.prompt_tokens - cached
    match policy:
        case Kv():
            price = policy.overlap_credit * (1 + policy.space_weight * (loads.pressure - 1))
            if loads.requests.min() < 1:
                price += loads.requests >= 1
            for_each_request = policy.request_weight * (loads.prompt_tokens + 1)
            running = policy.decode_weight * loads.decode_tokens + for_each_request * loads.requests
            return loads.prefill_tokens + price * missed + loads.decode_scale * running
        case LeastLoaded():
            return loads.prefill_tokens + loads.decode_tokens + loads.requests
    return np.zeros_like(cached)
