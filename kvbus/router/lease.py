"""A request's hold on the worker that was chosen for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Self

from kvbus.http.client.exchange import Payload
from kvbus.router.context import Leg, RequestContext
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.health import Health
from kvbus.router.fleet.stored_responses import StoredResponses
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.record import LegObserver, LegRecord
from kvbus.selection.dispatcher import Dispatcher
from kvbus.upstream.apis import UNCACHED_PATHS
from kvbus.upstream.hand_off import PrefillLeg
from kvbus.upstream.parsing import Bytes
from kvbus.upstream.plugin_calls import PluginFailed
from kvbus.upstream.responses import Outcome, ResponseEnds, is_count, outcome_of
from kvbus.upstream.stream_events import StreamStart, error_at_end
from kvbus.upstream.usage_filter import UsageFilter


@dataclass(frozen=True, kw_only=True)
class LeaseServices:
    """What every lease reports to."""

    fleet: Fleet
    dispatcher: Dispatcher
    stored: StoredResponses
    observers: Sequence[LegObserver]


class _Hit(NamedTuple):
    """The engine's own figures for a prompt."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None


class Lease:
    """One try at a request: the chosen worker, what to send it, and the booking of the request's load on it.

    A front end sends `body` with `headers` to the worker's URL plus the request's path. If the engine begins to
    serve the request, it calls `accept` and gives each chunk of the response to `received`. Then it calls `end`.
    Use the lease in a `with` block, so that the booking also ends if the front end is cancelled or fails: unlike
    a reservation over HTTP, a lease never expires.

    Attributes:
        prefill: The other leg, if this is a decode worker and a prefill worker is booked too. `body` has no
            hand-off in it. Give it to a `HandOffExchange`, or give its worker's address to a sidecar.
        predicted_tokens: The hit that is expected where the prompt is computed, or None if that is not known.
        usage_filter: Set by `accept` if the router has asked for usage. The stream must go to the client through it.
    """

    def __init__(self, request: RequestContext, services: LeaseServices) -> None:
        assert request.leg
        self.request = request
        self.worker = request.leg.worker
        self.headers = request.leg.headers
        self.predicted_tokens = (request.prefill_leg or request.leg).predicted_tokens
        self.prefill: PrefillLeg | None = None
        self.is_accepted = False
        self.usage_filter: UsageFilter | None = None
        self._services = services
        self._leg = request.leg
        self._prefill_leg = request.prefill_leg
        if self._prefill_leg:
            self.prefill = PrefillLeg(
                self._prefill_leg.worker, self._prefill_leg.headers, self._on_prefill_end
            )
        self.has_ended = self._is_at_start = self._keeps_start = False
        self._opening: StreamStart | None = None
        self._answering: Health | None = None  # its worker's, from the first token on
        self._may_be_stored = request.body.api.stores(request.body.fields)
        self._ends = ResponseEnds(streamed=False)
        self._events = 0  # a stream with no usage has about one event for each token
        request.outcome = request.reported_tokens = None
        request.was_error_event = False

    @property
    def body(self) -> Payload:
        return self.request.payload

    @property
    def deciding_worker(self) -> FleetWorker:
        """The worker whose failure, or answer, ends the request."""
        if self._prefill_leg and self.prefill and self.prefill.ends_request:
            return self._prefill_leg.worker
        return self.worker

    def accept(self, *, streamed: bool) -> None:
        """Say that the engine has begun to serve the request. It cannot be retried now, so its body is freed."""
        request = self.request
        trial = request.rank_trial
        if trial and trial.worker in (self.worker, self.prefill and self.prefill.worker):
            trial.confirm(self._services.fleet)
        if self.prefill and not self.prefill.was_started:  # a sidecar has run the exchange
            self.prefill.end("answered")
        request.forget_prompt()
        request.was_streamed = streamed
        if streamed and request.asks_for_usage:
            self.usage_filter = UsageFilter(self.worker)
        self.is_accepted = self._is_at_start = self._keeps_start = True
        self._opening = StreamStart(request.body.api) if streamed else None
        self._ends = ResponseEnds(streamed)

    def received(self, chunk: bytes) -> bool:
        """Take note of a part of the response's body. The first output shows that the prefill is over.

        Return whether the next part is wanted as soon as it comes. If not, later ones may be joined.
        """
        if self.request.was_streamed or self.request.body.api.by_cache:  # of the others, nothing is read
            self._ends.add(chunk)
        if self.request.traced_prompt:
            self._events += chunk.count(b"data:")
        if self._is_at_start:
            self._read_start(chunk)
        return self._is_at_start

    def end(self, outcome: Outcome, *, advice: str = "") -> None:
        """End the bookings. Only the first call counts. `advice` is a remedy to log with a failure."""
        if self.has_ended:
            return
        self.has_ended = True
        request, prefill = self.request, self.prefill
        if self._answering:
            self._answering.answering -= 1
        if request.was_streamed and outcome in ("answered", "abandoned"):
            outcome = self._outcome_of_stream() or outcome
        decides = not (prefill and prefill.ends_request)
        request.outcome = outcome if decides or not prefill else prefill.outcome
        hit = _Hit()
        try:
            if prefill and not prefill.is_detached:
                prefill.end("abandoned")
            if request.outcome == "answered" and self.is_accepted and request.body.api.by_cache:
                hit = self._read_usage()
        finally:
            # An engine that accepted the request will cache its prompt, unless it then refused it in the stream.
            was_refused = self._opening and self._opening.status and not self._opening.has_token
            request.was_accepted = self.is_accepted and not was_refused
            self._services.dispatcher.release(self._leg.booking_id, failed=not request.was_accepted)
        self._report(self._leg, outcome if decides else None, advice, hit)

    @contextmanager
    def giving_up_worker(self) -> Iterator[None]:
        """End this worker's booking with no verdict on it. The block books another, to which the prefill leg passes."""
        self.has_ended = True
        self._services.dispatcher.release(self._leg.booking_id, failed=True)
        try:
            yield
        except BaseException:
            if self.prefill:
                self.prefill.end("abandoned")
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end("abandoned")

    def _read_start(self, chunk: bytes) -> None:
        request = self.request
        if not self._answering:
            if self._opening:
                self._opening.add(chunk)
            if not self._opening or self._opening.has_token:
                self._note_first_token()
        if self._keeps_start:
            self._keeps_start = request.body.api.reads_start and self._ends.add_to_start(chunk)
            if self._may_be_stored and self._services.stored.note(
                self._ends.start, self.worker, request.tenant
            ):
                self._keeps_start = False
        self._is_at_start = self._keeps_start or not self._answering

    def _note_first_token(self) -> None:
        self._answering = self.worker.health
        if not self.has_ended:
            self._answering.answering += 1
        self.request.first_token_seconds = perf_counter() - self.request.started
        self._services.dispatcher.prefill_complete(self._leg.booking_id)
        if self.request.lookup:
            self.request.lookup.computed()

    def _outcome_of_stream(self) -> Outcome | None:
        """Some clients hang up at an error or, like Codex, at the last event, and do not wait for the end."""
        if status := error_at_end(self._ends.end):
            return outcome_of(status)
        return "answered" if self.request.body.api.has_last_event(self._ends.end) else None

    def _read_usage(self) -> _Hit:
        usage = self.request.body.api.usage(self._ends.start, self._ends.end) or {}
        output_tokens = usage.get("completion_tokens")
        self.request.output_tokens = (
            output_tokens if is_count(output_tokens) and output_tokens else self._events
        )
        # A decode worker counts the blocks that it was handed as a hit.
        return _Hit() if self.prefill else self._take_hit(self._leg, usage)

    def _take_hit(self, leg: Leg, usage: Mapping[str, Any]) -> _Hit:
        """Read the figures in a worker's `usage`, and give them to the selector before the leg is released."""
        request = self.request
        if not is_count(prompt_tokens := usage.get("prompt_tokens")):
            return _Hit()
        request.prompt_tokens = prompt_tokens
        try:
            cached_tokens = request.body.dialect(leg.worker.engine).cached_tokens(usage)
        except PluginFailed:
            return _Hit()
        if not is_count(cached_tokens):
            return _Hit(prompt_tokens) if cached_tokens is None else _Hit()
        request.reported_tokens = cached_tokens
        leg.worker.reports_hits = True
        self._services.dispatcher.selector.report_hit(leg.booking_id, prompt_tokens, cached_tokens)
        return _Hit(prompt_tokens, cached_tokens)

    def _on_prefill_end(self, outcome: Outcome, answer: Bytes, advice: str) -> None:
        leg, api = self._prefill_leg, self.request.body.api
        assert leg
        try:
            hit = self._take_hit(leg, api.usage(b"", answer) or {}) if api.by_cache else _Hit()
        finally:
            self._services.dispatcher.release(leg.booking_id, failed=outcome != "answered")
        self._report(leg, outcome, advice, hit)

    def _hand_off_result(self) -> str | None:
        if not self.prefill:
            return self._leg.why_alone
        if self.request.outcome == "answered":
            return self.prefill.why_unused or "done"
        return self.request.outcome if self.request.outcome in ("late", "abandoned") else "failed"

    def _report(self, leg: Leg, outcome: Outcome | None, advice: str, hit: _Hit) -> None:
        request = self.request
        gives_response = leg is self._leg
        record = LegRecord(
            worker=leg.worker,
            outcome=outcome,
            runs_model=request.method == "POST" and request.route not in UNCACHED_PATHS,
            is_comparable=request.is_comparable,
            had_output=gives_response and self._answering is not None,
            failed_before=request.failed_before,
            advice=advice,
            prediction=leg.prediction,
            prompt_tokens=hit.prompt_tokens,
            cached_tokens=hit.cached_tokens,
            hand_off=self._hand_off_result() if gives_response else None,
            prefill_worker=self.prefill.worker.name if gives_response and self.prefill else None,
        )
        for observe in self._services.observers:
            observe(record)
