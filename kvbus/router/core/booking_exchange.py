"""Exchanges bookings with other routers, through the bridges.

An engine's report is a second old, and most prefills are shorter than that. Routers that knew only the reports would
send their prompts to the same idle worker at the same moment.
"""

import math
import secrets
from collections.abc import Callable

from kvbus.consumer.follower import Follower
from kvbus.router.core.fleet import UNHEARD, Fleet
from kvbus.selection import Load, Selector
from kvbus.selection.reports import ALONE_AFTER

_REPEAT_EVERY = 1.0  # seconds


class BookingExchange:
    """A router that is alone only says so once a second. With others, it sends each change of its bookings."""

    def __init__(
        self, follower: Follower, fleet: Fleet, selector: Selector, clock: Callable[[], float]
    ) -> None:
        self._follower, self._fleet, self._selector, self._clock = follower, fleet, selector, clock
        self._id = secrets.randbits(48)
        self._heard_at = self._repeat_at = -math.inf

    def listen(self) -> None:
        """Give the selector what other routers have said."""
        heard = self._follower.heard_bookings
        while heard:
            booked, at = heard.popleft()
            if booked.router != self._id:
                self._heard_at = at
                load = Load(
                    booked.requests, booked.prefill_tokens, booked.decode_tokens, False, booked.prefixes
                )
                self._selector.report_bookings(booked.worker, booked.router, load, at)

    def tell(self) -> None:
        """Send the bookings that have changed."""
        if (now := self._clock()) - self._heard_at < ALONE_AFTER:
            self._send(self._selector.changed_loads(now))

    def repeat(self) -> None:
        """Call this several times a second. A message can be lost, and a router can start or stop at any time."""
        self.listen()
        if (now := self._clock()) < self._repeat_at:
            return
        self._repeat_at = now + _REPEAT_EVERY
        loads, has_company = self._selector.loads(now), now - self._heard_at < ALONE_AFTER
        # Only a worker that a bridge reports can carry a message.
        one_for_each_model = {
            next((worker.name for worker in workers if worker.state != UNHEARD), None)
            for workers in self._fleet.models.values()
        }
        self._send(
            {
                name: load
                for name, load in loads.items()
                if name in one_for_each_model or (has_company and load.requests)
            }
        )

    def _send(self, loads: dict[str, Load]) -> None:
        if loads:
            figures = {
                name: (each.requests, each.prefill_tokens, each.decode_tokens, each.prefixes)
                for name, each in loads.items()
            }
            self._follower.send_bookings(self._id, figures)
