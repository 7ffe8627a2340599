"""A request's hold on a prefill worker, and the hand-off from there to its decode worker."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from multidict import CIMultiDict

from kvbus.plugin import Body, PrefillWorker
from kvbus.router.client.exchange import Payload
from kvbus.router.core.booking import Booking, Figures
from kvbus.router.core.errors import PluginFailed
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.outcomes import Outcome
from kvbus.router.core.plugin_guards import GuardedHandOff
from kvbus.router.core.request import ClientRequest


class DecodeLeg(NamedTuple):
    """What a hand-off changes in the request for the decode worker."""

    body: Payload
    headers: Mapping[str, str]


class PrefillLeg:
    """A front end that runs the exchange sends `start()` with `headers` to `url`, and then calls `end`.

    One that leaves the exchange to a sidecar needs only `url`. The lease that has this leg ends it.

    Attributes:
        outcome: How it ended, or None if it has not.
        ends_request: Whether the decode worker's part no longer matters: this leg failed, or gave the answer.
    """

    def __init__(
        self,
        booking: Booking,
        headers: CIMultiDict[str],
        figures: Figures,
        request: ClientRequest,
        hand_off: GuardedHandOff,
    ) -> None:
        worker, described = booking.worker, booking.worker.description
        self.worker, self.url, self.headers, self.booking = worker.name, worker.url, headers, booking
        self.at_once = hand_off.unguarded.at_once
        self.outcome: Outcome | None = None
        self.was_started = self.is_detached = self.ends_request = False
        self._figures, self._hand_off = figures, hand_off
        self._request: ClientRequest | None = request
        self._known = PrefillWorker(
            worker.url, described.rank if worker.headers else None, described.hand_off
        )
        self._changes: Body = {}

    @property
    def lease_seconds(self) -> float | None:
        seconds: float | None = self._hand_off.call("lease_seconds", self._known)
        return seconds

    def start(self) -> Payload:
        """The body for the prefill worker."""
        assert self._request
        self.was_started = True
        self._changes = self._hand_off.call("prefill", self._request.body, self._known)
        return self._request.body_for(self.booking.worker, self._changes)

    def whole_response(self, answer: Any) -> str | None:
        """The response for the client, if the prefill worker's `answer` leaves nothing to decode."""
        assert self._request
        text: str | None = self._hand_off.call("finished", self._request.body, answer)
        self.ends_request = text is not None
        return text

    def decode_leg(self, worker: FleetWorker, answer: Any) -> DecodeLeg | None:
        """The request for this decode worker, or None if `answer` has no hand-off. It is good for one try."""
        assert self._request
        if (changes := self._hand_off.call("decode", self._request.body, self._changes, answer)) is None:
            self.booking.outcomes.warn_of_no_hand_off(self.booking.worker)
            return None
        return DecodeLeg(
            self._request.body_for(worker, changes), self._hand_off.call("decode_headers", changes)
        )

    def detach(self) -> None:
        """Say that the decode worker has its blocks. The caller, and not the lease, will now end this leg."""
        self.is_detached, self.ends_request = True, False

    def forget_request(self) -> None:
        self._request = None

    def end(self, outcome: Outcome, response: bytes | bytearray = b"", *, advice: str = "") -> None:
        """End the booking. Only the first call counts. `response` is the body of the worker's answer."""
        if self.outcome:
            return
        self.outcome, booking = outcome, self.booking
        self.ends_request = outcome not in ("answered", "abandoned") and not self.is_detached
        try:
            booking.outcomes.record(booking.worker, outcome, advice)
            if booking.api.by_cache and (usage := booking.api.usage(b"", response)):
                with suppress(PluginFailed):
                    booking.note_usage(usage, self._figures)
        finally:
            booking.dispatcher.release(booking.id, failed=outcome != "answered")
