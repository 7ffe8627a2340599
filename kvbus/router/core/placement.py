"""Places one request: gives it a lease on the best worker, and on others for as long as a retry is safe."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from kvbus.base.terms import TierMatch
from kvbus.consumer.index import Index
from kvbus.plugin import Prompt
from kvbus.router.core.dispatch import Dispatcher, RoutingJob
from kvbus.router.core.engines import Engines
from kvbus.router.core.errors import PluginFailed, RouterError, Unavailable
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.lease import Booking, Figures, Lease
from kvbus.router.core.listings import ModelListings
from kvbus.router.core.outcomes import Outcome, OutcomeRecorder
from kvbus.router.core.own_bridge import OwnBridge
from kvbus.router.core.prompts import TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.retries import RetryBudget, workers_to_try
from kvbus.router.core.stored_responses import StoredResponses
from kvbus.router.core.trace_file import TraceFile
from kvbus.selection import Choice
from kvbus.selection.terms import Matches

_BYTES_PER_TOKEN = 4  # to estimate the load of a prompt that was not tokenized
_MOST_ESTIMATED = 32_768  # tokens; most of a larger body is images or audio
_request_numbers = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The parts of the core that every placement uses."""

    index: Index
    fleet: Fleet
    dispatcher: Dispatcher
    outcomes: OutcomeRecorder
    engines: Engines
    bridge: OwnBridge
    listings: ModelListings
    stored: StoredResponses
    retries: RetryBudget
    clock: Callable[[], float]
    session_header: str | None = None
    trace: TraceFile | None = None


class Placement:
    """One request on its way to a worker. It is dropped, with the prompt, once an engine accepts the request."""

    def __init__(
        self,
        routing: Routing,
        request: ClientRequest,
        headers: Mapping[str, str],
        started: float,
        only: FleetWorker | None = None,
    ) -> None:
        """A request that `only` one worker can serve is never moved to another."""
        self._routing, self._request, self._headers = routing, request, headers
        self._started, self._only = started, only
        self._id = f"#{next(_request_numbers)}"  # no reservation over HTTP can have this id
        self.figures = Figures(request.model, request.adapter)
        self._prompts: Mapping[str, TokenPrompt] = {}
        self._hashes: Sequence[int] = ()
        self._turns: Sequence[bytes] = ()
        self._tried: set[str] = set()  # engines' URLs
        self._was_refused = self._tried_other_rank_header = False

    def workers(self) -> Sequence[FleetWorker]:
        """The workers among which to choose now. There is at least one."""
        if self._only:
            return [self._only]
        serving = list(filter(self._routing.dispatcher.takes_requests, self._request.capable_workers()))
        return workers_to_try(serving, self._tried, self._routing.clock(), was_refused=self._was_refused)

    async def first_lease(
        self, prompts: Mapping[str, TokenPrompt], hashes: Sequence[int], turns: Sequence[bytes] = ()
    ) -> Lease:
        """`prompts` are by engine name. `hashes` and `turns` are for `kvbus.selection.Request`."""
        self._prompts, self._hashes, self._turns = prompts, hashes, turns
        self._routing.retries.note_request()
        return await self._lease(self._only)

    async def _lease(self, on: FleetWorker | None, rank_headers: Mapping[str, str] | None = None) -> Lease:
        dispatcher = self._routing.dispatcher
        estimate = min(len(self._request.raw) // _BYTES_PER_TOKEN, _MOST_ESTIMATED)
        length = max((prompt.length for prompt in self._prompts.values()), default=estimate)
        job = RoutingJob(
            *(self._id, self.workers, self._matches, length, self._hashes),
            turns=self._turns,
            session=self._session(),
            streamed=self._request.body.get("stream") is True or not self._request.api.by_cache,
        )
        choice = dispatcher.reserve_at_once(job, on) if on else await dispatcher.reserve(job)
        dispatcher.renew_until_released(job.id)
        try:
            if not (worker := self._routing.fleet.workers.get(choice.worker)):
                raise Unavailable(f"{choice.worker} has just left the fleet; try again")
            return self._lease_for(worker, choice, rank_headers)
        except BaseException:
            dispatcher.release(job.id, failed=True)
            raise

    def _session(self) -> int | None:
        """A client's name for its conversation, as a number, so that a long one takes no more room."""
        header, request = self._routing.session_header, self._request
        name = self._headers.get(header) if header and request.api.by_cache else None
        return hash((name, request.model, request.adapter, request.salt)) if name else None

    def _lease_for(
        self, worker: FleetWorker, choice: Choice, rank_headers: Mapping[str, str] | None
    ) -> Lease:
        routing, request, figures = self._routing, self._request, self.figures
        engine = worker.description.engine
        dialect, prompt = request.dialect(engine), self._prompts.get(engine)
        self._tried.add(worker.url)
        headers = routing.engines.client_headers(worker.url, self._headers)
        headers.update(worker.headers if rank_headers is None else rank_headers)
        body = request.body_for(worker)

        is_text = prompt and not request.facts.has_media
        told = Prompt(prompt.ids, request.adapter_on(worker), prompt.salt) if prompt and is_text else None
        routing.bridge.routed(worker.name, told, dialect.call("notices", request.body))

        # Without its images' hashes, the router's match stops at the first one and the engine's does not.
        length = None
        with suppress(PluginFailed):
            if prompt and (is_text or prompt.media) and dialect.call("reports_hit", request.body):
                length = prompt.length
        figures.worker, figures.tries = worker.name, figures.tries + 1
        figures.predicted_tokens = choice.cached_tokens if prompt else None
        listeners = request.length_listeners.get(engine, ())
        note_id = routing.stored.note if request.api.stores(request.body) else None
        trace, write_trace = routing.trace, None
        if trace and prompt and (is_text or prompt.media):
            write_trace = partial(trace.write, trace.begin(prompt, worker.description.model))
        return Lease(
            Booking(self._id, worker, request.api, self._started, length, listeners, note_id, write_trace),
            headers,
            body,
            figures,
            dispatcher=routing.dispatcher,
            outcomes=routing.outcomes,
            on_accept=partial(self._on_accept, worker, rank_headers),
            lease_another=partial(self._retry, worker),
        )

    def _matches(self) -> Matches:
        # Engines may tokenize one request differently, so each worker is matched on its engine's tokens.
        index, fleet, request = self._routing.index, self._routing.fleet, self._request
        known = fleet.workers
        matches: dict[str, TierMatch] = {}
        for engine, prompt in self._prompts.items():
            found = prompt.match(index)
            for worker in fleet.models.get(prompt.model, ()) if fleet.adapters and not prompt.adapter else ():
                if adapter := request.adapter_on(worker):
                    found.pop(worker.name, None)
                    if own := prompt._replace(adapter=adapter).match(index).get(worker.name):
                        found[worker.name] = own
            matches |= {
                n: tiers for n, tiers in found.items() if n in known and known[n].description.engine == engine
            }
        return matches

    async def _retry(self, worker: FleetWorker, outcome: Outcome) -> Lease:
        routing = self._routing
        if outcome == "rejected" and (other := self._other_rank_headers(worker)):
            return await self._lease(worker, other)
        if outcome == "not_found" and not self._only:
            routing.listings.refresh_soon(self._headers)
        # In any other case the request may have run, or would fail anywhere, or may be what killed the engine.
        is_safe = outcome in ("unreachable", "busy", "gateway_error")
        if not (is_safe or (outcome == "not_found" and self._request.adapter)):
            raise Unavailable(f"the request ended as `{outcome}` on {worker.name}, so it is not sent again")
        if self._only:
            raise Unavailable(f"only {worker.name} can serve this request, and it is {outcome}; try again")
        if outcome != "unreachable":  # a failed connect has cost no engine anything
            if self._was_refused:
                routing.retries.note_wasted_retry()
            self._was_refused = True
            if not routing.retries.allows(routing.clock()):
                routing.outcomes.metrics.retries.labels("over_budget").inc()
                raise Unavailable("too many retries have been refused; try again later")
        if outcome == "not_found":
            try:
                self.workers()
            except RouterError:  # the adapter may have moved to a worker that is not yet known to have it
                await routing.listings.refresh(self._headers)
        try:
            lease = await self._lease(None)
        except RouterError:
            routing.outcomes.metrics.retries.labels("no_worker").inc()
            raise
        routing.outcomes.metrics.retries.labels("sent").inc()
        return lease

    def _other_rank_headers(self, worker: FleetWorker) -> Mapping[str, str] | None:
        """The other way to name this worker's rank, if its engine has two and this request has tried one."""
        if self._tried_other_rank_header or not worker.headers:
            return None
        self._tried_other_rank_header = True
        sent, described = worker.headers, worker.description.headers
        other = described if sent != described else self._alternative_for(worker)
        return other if other != sent else None

    def _alternative_for(self, worker: FleetWorker) -> Mapping[str, str]:
        described = worker.description
        return (
            self._request.dialect(described.engine).call("other_rank_headers", described.rank)
            or described.headers
        )

    def _on_accept(self, worker: FleetWorker, rank_headers: Mapping[str, str] | None) -> None:
        # The engine has taken the other way of naming a rank after refusing the first, so use it for all ranks.
        for rank in self._routing.fleet.at(worker.url) if rank_headers is not None else ():
            is_described = rank_headers == worker.description.headers
            rank.headers = rank.description.headers if is_described else self._alternative_for(rank)
