"""A request's hold on the worker that was chosen for it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Self

from multidict import CIMultiDict

from kvbus.router.core import hit_check
from kvbus.router.core.dispatch import Dispatcher
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.outcomes import Outcome, OutcomeRecorder
from kvbus.router.core.prompts import TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.selection import Choice


class Lease:
    """The chosen worker, what to send it, and the booking of the request's load on it.

    A front end sends `body` with `headers` to `url` plus the request's path. It gives each chunk of the
    response to `received`, and then calls `end`. Use the lease in a `with` block, so that the booking also
    ends if the front end is cancelled or fails: unlike a reservation over HTTP, a lease never expires.
    """

    def __init__(
        self,
        request: ClientRequest,
        headers: Mapping[str, str],
        worker: FleetWorker,
        choice: Choice,
        prompt: TokenPrompt | None,
        *,
        dispatcher: Dispatcher,
        outcomes: OutcomeRecorder,
        lease_another: Callable[[], Awaitable["Lease"]],
    ) -> None:
        self.worker = worker.name
        self.url = worker.description.url or ""
        self.headers = CIMultiDict(headers)
        self.headers.update(worker.description.headers)  # they choose the rank
        self.body = request.body_for(worker)
        self.predicted_tokens = None if prompt is None else choice.cached_tokens
        self._request, self._worker, self._choice, self._prompt = request, worker, choice, prompt
        self._dispatcher, self._outcomes, self._lease_another = dispatcher, outcomes, lease_another
        self._response_end = hit_check.ResponseEnd()
        self._decoding = self._ended = False

    def received(self, chunk: bytes) -> None:
        """Take note of a chunk of the response. The first one shows that the prefill is over."""
        if not self._decoding:
            self._decoding = True
            self._dispatcher.prefill_complete(self._choice.request)
        self._response_end.add(chunk)

    def end(self, outcome: Outcome, *, accepted: bool = False, advice: str = "") -> None:
        """End the booking. Only the first call counts.

        `accepted` says that the engine began to serve the request, and so will cache its prompt.
        `advice` is a remedy to log with a failure.
        """
        if self._ended:
            return
        self._ended = True
        try:
            self._outcomes.record(self._worker, self.url, outcome, advice)
            if outcome == "answered":
                self._check_hit()
        finally:
            self._dispatcher.release(self._choice.request, failed=not accepted)

    async def retry(self) -> "Lease":
        """Lease a worker of an engine that this request has not tried. Raises RouterError.

        Call `end` first, to say what went wrong. Otherwise this lease ends as abandoned.
        """
        self.end("abandoned")
        return await self._lease_another()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end("abandoned")

    def _check_hit(self) -> None:
        # The router's match stops at the first image and the engine's does not, so they cannot be compared.
        if self._prompt is None or self._request.has_media:
            return
        usage = self._request.api.usage(bytes(self._response_end)) or {}
        if found := hit_check.compare(
            self._request, self._worker, self._prompt.length, self._choice.cached_tokens, usage
        ):
            self._outcomes.record_hit(self._worker, found)
