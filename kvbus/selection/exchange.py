"""Exchanges bookings with other routers, through the bridges.

An engine's report is a second old, and most prefills are shorter than that. Routers that knew only the reports would
send their prompts to the same idle worker at the same moment.
"""

import math
import secrets
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, TypeAlias

from kvbus.selection.reports import ALONE_AFTER
from kvbus.selection.selector import Selector
from kvbus.selection.terms import Load
from kvbus.stream.messages import Booked

_REPEAT_EVERY = 1.0  # seconds
_SLOT = 0.003  # seconds, which is a little more than a booking takes to reach the others
_MOST_SLOTS = 8

Figures: TypeAlias = tuple[int, int, int, Sequence[tuple[int, int]], Sequence[tuple[int, int]]]
"""The last five fields of a `Booked`."""


class BookingBus(Protocol):
    """Carries bookings between routers. A message may be lost."""

    @property
    def heard_bookings(self) -> deque[tuple[Booked, float]]:
        """What every router has sent, with the time at which it came."""

    def send_bookings(self, router: int, loads: Mapping[str, Figures]) -> None: ...


class BookingExchange:
    """A router that is alone only says so once a second. With others, it sends each change of its bookings.

    Attributes:
        announcers: The workers whose bookings are repeated even if there are none, so that others hear of this router.
    """

    def __init__(self, bus: BookingBus, selector: Selector, router_id: int | None = None) -> None:
        self.announcers: Collection[str] = ()
        self._bus = bus
        self._selector = selector
        self._id = secrets.randbits(48) if router_id is None else router_id
        self._heard_at = self._repeat_at = -math.inf

    def listen(self) -> None:
        """Give the selector what other routers have said."""
        heard = self._bus.heard_bookings
        while heard:
            booked, at = heard.popleft()
            if booked.router != self._id:
                self._heard_at = at
                load = Load(
                    booked.requests,
                    booked.prefill_tokens,
                    booked.decode_tokens,
                    False,
                    booked.prefixes,
                    booked.segments,
                )
                self._selector.report_bookings(booked.worker, booked.router, load, at)

    def head_start(self, now: float) -> float:
        """The seconds that this router leaves to those before it, so that routers choose one after another."""
        earlier = sum(
            1 for other in self._selector.other_routers(now) if isinstance(other, int) and other < self._id
        )
        return _SLOT * (earlier % _MOST_SLOTS)

    def tell(self, now: float) -> None:
        """Send the bookings that have changed."""
        if now - self._heard_at < ALONE_AFTER:
            self._send(self._selector.changed_loads(now))

    def repeat(self, now: float) -> None:
        """Call this several times a second. A message can be lost, and a router can start or stop at any time."""
        self.listen()
        if now < self._repeat_at:
            return
        self._repeat_at = now + _REPEAT_EVERY
        has_company = now - self._heard_at < ALONE_AFTER
        self._send(
            {
                name: load
                for name, load in self._selector.loads(now).items()
                if name in self.announcers or (has_company and load.requests)
            }
        )

    def _send(self, loads: dict[str, Load]) -> None:
        if loads:
            figures = {
                name: (each.requests, each.prefill_tokens, each.decode_tokens, each.prefixes, each.segments)
                for name, each in loads.items()
            }
            self._bus.send_bookings(self._id, figures)
