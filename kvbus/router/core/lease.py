"""A request's hold on the worker that was chosen for it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple, Protocol, Self

from multidict import CIMultiDict

from kvbus.router.client.exchange import Payload
from kvbus.router.core.booking import Booking, Figures, is_count
from kvbus.router.core.errors import PluginFailed, Unavailable
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.hit_check import ResponseEnds
from kvbus.router.core.outcomes import Outcome
from kvbus.router.core.prefill_leg import PrefillLeg


class Watching(NamedTuple):
    """What a lease looks for in the response."""

    started: float  # when the request came, by `perf_counter`
    is_streamed: bool  # as the request asks
    on_response_start: Callable[[bytes, FleetWorker], bool] | None  # called until it returns True
    write_trace: Callable[[int, int | None], None] | None  # takes the output's length and the hit


class Placer(Protocol):
    """What a lease needs of its placement, for as long as the request may still go elsewhere."""

    def on_accept(self, lease: "Lease") -> None: ...
    def alternatives(self, lease: "Lease", count: int) -> Sequence[FleetWorker]: ...
    def move(self, worker: FleetWorker, prefill: PrefillLeg | None) -> "Lease": ...
    async def retry(self, lease: "Lease", failed: FleetWorker, outcome: Outcome) -> "Lease": ...


class Lease:
    """The chosen worker, what to send it, and the booking of the request's load on it.

    A front end sends `body` with `headers` to `url` plus the request's path. If the engine begins to serve the
    request, it calls `accept` and gives each chunk of the response to `received`. Then it calls `end`. Use the
    lease in a `with` block, so that the booking also ends if the front end is cancelled or fails: unlike a
    reservation over HTTP, a lease never expires.

    Attributes:
        prefill: The other leg, if this is a decode worker and a prefill worker is booked too. `body` has no
            hand-off in it.
        has_hand_off: A front end sets this to False if the prefill worker turns out to offer none.
    """

    def __init__(
        self,
        booking: Booking,
        headers: CIMultiDict[str],
        body: Payload,
        figures: Figures,
        *,
        watching: Watching,
        placer: Placer,
        prefill: PrefillLeg | None,
    ) -> None:
        self.worker, self.url, self.booking = booking.worker.name, booking.worker.url, booking
        self.headers, self.body, self.figures = headers, body, figures
        self.prefill, self.has_hand_off, self.is_streamed = prefill, bool(prefill), watching.is_streamed
        self.predicted_tokens = figures.predicted_tokens
        self._watching = watching
        self._placer: Placer | None = placer
        self._ends = ResponseEnds(streamed=False)
        self._at_start = self._streamed = False
        self._outcome: Outcome | None = None
        self._events = 0  # a stream with no usage has about one event for each token

    @property
    def deciding_worker(self) -> FleetWorker:
        """The worker whose failure, or answer, ends the request."""
        return (
            self.prefill.booking.worker if self.prefill and self.prefill.ends_request else self.booking.worker
        )

    def alternatives(self, count: int) -> Sequence[FleetWorker]:
        """Up to `count` other engines that could be sent the very same request, least loaded first."""
        return self._placer.alternatives(self, count) if self._placer else ()

    def move_to(self, worker: FleetWorker) -> "Lease":
        """Move the booking to the worker that a gateway has really sent the request to, before `accept`."""
        if not self._placer or self._outcome:
            return self
        prefill, self.prefill, self._outcome = self.prefill, None, "abandoned"
        self.booking.dispatcher.release(self.booking.id, failed=True)
        return self._placer.move(worker, prefill)

    def accept(self, *, streamed: bool) -> None:
        """Say that the engine has begun to serve the request. It cannot be retried now, so its body is freed."""
        if self._placer:
            self._placer.on_accept(self)
        if self.prefill:
            self.prefill.forget_request()
            if not self.prefill.was_started:  # a sidecar has run the exchange
                self.prefill.end("answered")
        self.body, self._placer = (), None
        self._ends, self._streamed, self._at_start = ResponseEnds(streamed), streamed, True

    def received(self, chunk: bytes) -> bool:
        """Take note of a part of the response's body. The first one shows that the prefill is over.

        Return whether the next part is wanted as soon as it comes. If not, later ones may be joined.
        """
        self._ends.add(chunk)
        if self._watching.write_trace:
            self._events += chunk.count(b"data:")
        if self._at_start:
            self._received_early(chunk)
        return self._at_start

    def end(self, outcome: Outcome, *, advice: str = "") -> None:
        """End the bookings. Only the first call counts. `advice` is a remedy to log with a failure."""
        if self._outcome:
            return
        booking, prefill, accepted = self.booking, self.prefill, self._placer is None
        is_own = self.deciding_worker is booking.worker
        self._outcome = self.figures.outcome = (prefill and not is_own and prefill.outcome) or outcome
        try:
            if prefill:
                if not prefill.is_detached:
                    prefill.end("abandoned")
                booking.outcomes.record_hand_off(booking.worker, prefill.worker, self._hand_off_result())
            if is_own:
                booking.outcomes.record(booking.worker, outcome, advice)
            if self._outcome == "answered" and accepted and booking.api.by_cache:
                self._read_usage()
        finally:
            # An engine that accepted the request will cache its prompt, however the response ended.
            booking.dispatcher.release(booking.id, failed=not accepted)

    async def retry(self) -> "Lease":
        """Lease another worker, or raise a RouterError if that is not safe, or if no other could do better.

        Call `end` first, to say what went wrong. Otherwise this lease ends as abandoned, and is not retried.
        """
        self.end("abandoned")
        if not (self._placer and self._outcome):
            raise Unavailable("an engine has accepted this request, so it cannot be sent again")
        return await self._placer.retry(self, self.deciding_worker, self._outcome)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end("abandoned")

    def _hand_off_result(self) -> str:
        if self._outcome == "answered":
            return "done" if self.has_hand_off else "not_offered"
        return self._outcome if self._outcome in ("late", "abandoned") else "failed"

    def _received_early(self, chunk: bytes) -> None:
        booking, figures, on_start = self.booking, self.figures, self._watching.on_response_start
        if figures.first_token_seconds is None:
            figures.first_token_seconds = seconds = perf_counter() - self._watching.started
            booking.dispatcher.prefill_complete(booking.id)
            if booking.api.by_cache:
                labels = booking.worker.description.model, "true" if self._streamed else "false"
                booking.outcomes.metrics.first_token_seconds(*labels).observe(seconds)
        self._at_start = booking.api.reads_start and self._ends.add_to_start(chunk)
        if on_start and on_start(self._ends.start, booking.worker):
            self._at_start = False

    def _read_usage(self) -> None:
        usage = self.booking.api.usage(self._ends.start, self._ends.end) or {}
        if not self.prefill:  # a decode worker counts the blocks that it was handed as a hit
            with suppress(PluginFailed):
                self.booking.note_usage(usage, self.figures)
        if self._watching.write_trace:
            output = usage["completion_tokens"] if is_count(usage.get("completion_tokens")) else 0
            self._watching.write_trace(output or self._events, self.figures.reported_tokens)
