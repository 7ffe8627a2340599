"""A request's hold on the worker that was chosen for it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, Self

from multidict import CIMultiDict

from kvbus.router.client.exchange import Payload
from kvbus.router.core.apis import Api
from kvbus.router.core.dispatch import Dispatcher
from kvbus.router.core.errors import PluginFailed, Unavailable
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.hit_check import Comparison, ResponseEnds
from kvbus.router.core.outcomes import Outcome, OutcomeRecorder
from kvbus.router.core.plugin_guards import dialect_of


@dataclass(slots=True)
class Figures:
    """What became of a request, for an access log. A field is None if it is not known. Times are in seconds."""

    model: str | None = None
    adapter: str | None = None
    worker: str | None = None
    tries: int = 0
    outcome: Outcome | None = None
    prompt_tokens: int | None = None
    predicted_tokens: int | None = None
    reported_tokens: int | None = None
    tokenize_seconds: float | None = None
    first_token_seconds: float | None = None


class Booking(NamedTuple):
    """All that a lease keeps of its request while the response lasts. It holds none of the prompt."""

    id: str
    worker: FleetWorker
    api: Api
    started: float  # by `perf_counter`
    length: int | None  # of the tokenized prompt, if the engine's hit can be compared with the prediction
    length_listeners: Sequence[Callable[[int], None]]
    on_response_start: Callable[[bytes, FleetWorker], bool] | None  # called until it returns True
    write_trace: Callable[[int, int | None], None] | None = None  # takes the output's length and the hit


class Lease:
    """The chosen worker, what to send it, and the booking of the request's load on it.

    A front end sends `body` with `headers` to `url` plus the request's path. If the engine begins to serve the
    request, it calls `accept` and gives each chunk of the response to `received`. Then it calls `end`. Use the
    lease in a `with` block, so that the booking also ends if the front end is cancelled or fails: unlike a
    reservation over HTTP, a lease never expires.
    """

    def __init__(
        self,
        booking: Booking,
        headers: CIMultiDict[str],
        body: Payload,
        figures: Figures,
        *,
        dispatcher: Dispatcher,
        outcomes: OutcomeRecorder,
        on_accept: Callable[[], None],
        lease_another: Callable[[Outcome], Awaitable["Lease"]],
    ) -> None:
        self.worker, self.url = booking.worker.name, booking.worker.url
        self.headers, self.body, self.figures = headers, body, figures
        self.predicted_tokens = figures.predicted_tokens
        self._booking, self._dispatcher, self._outcomes = booking, dispatcher, outcomes
        self._on_accept: Callable[[], None] | None = on_accept
        self._lease_another: Callable[[Outcome], Awaitable[Lease]] | None = lease_another
        self._ends = ResponseEnds(streamed=False)
        self._at_start = self._streamed = False
        self._outcome: Outcome | None = None
        self._output_tokens = self._events = 0  # a stream with no usage has about one event for each token

    def accept(self, *, streamed: bool) -> None:
        """Say that the engine has begun to serve the request. It cannot be retried now, so its body is freed."""
        if self._on_accept:
            self._on_accept()
        self.body, self._on_accept, self._lease_another = (), None, None
        self._ends, self._streamed, self._at_start = ResponseEnds(streamed), streamed, True

    def received(self, chunk: bytes) -> bool:
        """Take note of a part of the response's body. The first one shows that the prefill is over.

        Return whether the next part is wanted as soon as it comes. If not, later ones may be joined.
        """
        self._ends.add(chunk)
        if self._booking.write_trace:
            self._events += chunk.count(b"data:")
        if self._at_start:
            self._received_early(chunk)
        return self._at_start

    def end(self, outcome: Outcome, *, advice: str = "") -> None:
        """End the booking. Only the first call counts. `advice` is a remedy to log with a failure."""
        if self._outcome:
            return
        self._outcome = self.figures.outcome = outcome
        accepted = self._on_accept is None
        try:
            self._outcomes.record(self._booking.worker, outcome, advice)
            if outcome == "answered" and accepted and self._booking.api.by_cache:
                with suppress(PluginFailed):
                    self._read_usage()
                if self._booking.write_trace:
                    self._booking.write_trace(
                        self._output_tokens or self._events, self.figures.reported_tokens
                    )
        finally:
            # An engine that accepted the request will cache its prompt, however the response ended.
            self._dispatcher.release(self._booking.id, failed=not accepted)

    async def retry(self) -> "Lease":
        """Lease another worker, or raise a RouterError if that is not safe, or if no other could do better.

        Call `end` first, to say what went wrong. Otherwise this lease ends as abandoned, and is not retried.
        """
        self.end("abandoned")
        if not (self._lease_another and self._outcome):
            raise Unavailable("an engine has accepted this request, so it cannot be sent again")
        return await self._lease_another(self._outcome)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end("abandoned")

    def _received_early(self, chunk: bytes) -> None:
        booking, figures = self._booking, self.figures
        if figures.first_token_seconds is None:
            figures.first_token_seconds = seconds = perf_counter() - booking.started
            self._dispatcher.prefill_complete(booking.id)
            if booking.api.by_cache:
                labels = booking.worker.description.model, "true" if self._streamed else "false"
                self._outcomes.metrics.first_token_seconds(*labels).observe(seconds)
        self._at_start = booking.api.reads_start and self._ends.add_to_start(chunk)
        if booking.on_response_start and booking.on_response_start(self._ends.start, booking.worker):
            self._at_start = False

    def _read_usage(self) -> None:
        booking, described = self._booking, self._booking.worker.description
        usage = booking.api.usage(self._ends.start, self._ends.end)
        if not usage or not _is_count(prompt_tokens := usage.get("prompt_tokens")):
            return
        assert isinstance(prompt_tokens, int)
        self.figures.prompt_tokens = prompt_tokens
        cached = dialect_of(described.engine, booking.api.name).call("cached_tokens", usage)
        self.figures.reported_tokens = cached if _is_count(cached) else None
        if _is_count(usage.get("completion_tokens")):
            self._output_tokens = usage["completion_tokens"]
        if self.figures.reported_tokens is not None:
            self._dispatcher.selector.report_hit(booking.id, prompt_tokens, self.figures.reported_tokens)
        if booking.length is None or not (cached is None or _is_count(cached)):
            return
        for listener in booking.length_listeners:
            listener(prompt_tokens)
        predicted = self.predicted_tokens or 0
        comparison = Comparison(booking.length, predicted, described.block_size, prompt_tokens, cached or 0)
        self._outcomes.record_hit(booking.worker, comparison, reported=cached is not None)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32
