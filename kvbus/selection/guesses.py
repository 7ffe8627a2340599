"""The prompts that are assumed to be cached on the worker to which they were just sent."""

from collections import OrderedDict
from typing import NamedTuple

from kvbus.selection.bookings import Hashes, WorkerBookings


class _Guess(NamedTuple):
    bookings: WorkerBookings
    hashes: Hashes
    until: float


class Guesses:
    """Keeps each worker's `WorkerBookings.guesses` up to date."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._by_request: OrderedDict[str, _Guess] = OrderedDict()  # in the order of their expiry

    def add(self, request: str, bookings: WorkerBookings, hashes: Hashes, now: float) -> None:
        if self._seconds and hashes:
            self.forget(request)
            self._by_request[request] = _Guess(bookings, hashes, now + self._seconds)
            bookings.guesses.add(hashes, bookings.name)

    def forget(self, request: str) -> None:
        if guess := self._by_request.pop(request, None):
            guess.bookings.guesses.remove(guess.hashes, guess.bookings.name)

    def forget_worker(self, bookings: WorkerBookings) -> None:
        for request in [key for key, guess in self._by_request.items() if guess.bookings is bookings]:
            self.forget(request)

    def expire(self, now: float) -> None:
        while self._by_request and next(iter(self._by_request.values())).until <= now:
            self.forget(next(iter(self._by_request)))
