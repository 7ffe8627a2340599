"""The router core: a request goes in, and a lease on the best worker comes out."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Self

from kvbus.consumer.follower import Follower
from kvbus.consumer.index import Index
from kvbus.plugin import Scope
from kvbus.router.core.apis import APIS, BY_LOAD, LISTED
from kvbus.router.core.booking_exchange import BookingExchange
from kvbus.router.core.dispatch import Dispatcher, RoutingJob
from kvbus.router.core.engines import Engines
from kvbus.router.core.errors import NotFound, Unavailable
from kvbus.router.core.fleet import Fleet, FleetWorker, without_frozen
from kvbus.router.core.lease import Lease
from kvbus.router.core.listings import Card, ModelListings
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.core.offload import Offloader
from kvbus.router.core.outcomes import OutcomeRecorder
from kvbus.router.core.own_bridge import NoBridge, OwnBridge
from kvbus.router.core.pacing import Pacer
from kvbus.router.core.parsing import Bytes
from kvbus.router.core.placement import Allowed, Placement
from kvbus.router.core.plugin_guards import own_routes
from kvbus.router.core.prompts import HashPrompt, TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.retries import RetryBudget
from kvbus.router.core.routing import Routing
from kvbus.router.core.stored_responses import StoredResponses
from kvbus.router.core.tokenizing import PromptTokenizer, TokenizerSettings
from kvbus.router.core.trace_file import TraceFile
from kvbus.router.core.tracking import FleetTracker
from kvbus.selection import Request, Role, Selector
from kvbus.stream.messages import Description


@dataclass(frozen=True, kw_only=True)
class CoreSettings:
    """What a core needs besides its index."""

    selector: Selector
    tokenizer: TokenizerSettings
    bridge: OwnBridge = field(default_factory=NoBridge)
    secret: bytes = field(default=b"", repr=False)  # of the canonical hash
    read_engine_key: Callable[[], str] = str  # for engines whose key the bridge does not have
    checks_client_keys: bool = False  # if so, an engine is sent its own key with each request
    clock: Callable[[], float] = time.monotonic
    splits_requests: bool = True  # False if the front end can have no hand-off run
    session_header: str | None = None  # in which clients name their conversations
    trace: TraceFile | None = None


class RouterCore:
    """What every front end shares. It runs on one event loop, and refuses a request with a RouterError.

    Use it in `async with`, which follows the fleet in the background meanwhile.

    Attributes:
        paths: The paths that `lease` takes.
        engines: Sends requests to engines, for a front end that forwards them itself.
        stopping: Set this when the process is about to end, so that `check_ready` fails.
    """

    def __init__(self, index: Index, follower: Follower, settings: CoreSettings) -> None:
        bridge, clock = settings.bridge, settings.clock
        engines, self._offloader = (
            Engines(bridge, settings.read_engine_key, settings.checks_client_keys),
            Offloader(),
        )
        self._tracker = FleetTracker(index, follower, bridge, engines, clock)
        self.index, self.fleet, self.engines, self.stopping = index, self._tracker.fleet, engines, False
        exchange = BookingExchange(follower, self.fleet, settings.selector, clock)
        self.dispatcher = Dispatcher(self.fleet, settings.selector, clock, exchange)
        self.metrics = RouterMetrics(self._tracker, self.dispatcher)
        self._tracker.on_sync += [self.dispatcher.follow_fleet, self.metrics.forget]
        self._tokenizer = PromptTokenizer(
            settings.tokenizer, engines, self._offloader, self.fleet, self.metrics, clock
        )
        self._routing = Routing(
            index=index,
            fleet=self.fleet,
            dispatcher=self.dispatcher,
            outcomes=OutcomeRecorder(self.fleet, self.metrics, clock),
            engines=engines,
            bridge=bridge,
            listings=ModelListings(self.fleet, engines, bridge),
            stored=StoredResponses(self.fleet, engines),
            retries=RetryBudget(),
            clock=clock,
            splits_requests=settings.splits_requests,
            session_header=settings.session_header,
            trace=settings.trace,
        )
        self._engines_by_path, self._pacer = own_routes(), Pacer()
        self.paths = list(APIS | self._engines_by_path)
        self._follower, self._secret, self._exit_stack = follower, settings.secret, AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._tracker.sync()
        self._exit_stack.callback(self.engines.client.close)
        self._exit_stack.callback(self._offloader.close)
        # A task group ends the body of the `async with` if one of its tasks fails.
        tasks = await self._exit_stack.enter_async_context(asyncio.TaskGroup())
        for work in (
            self._tracker.keep_in_sync(),
            self._tracker.check_health(),
            self._routing.listings.run(),
        ):
            self._exit_stack.callback(tasks.create_task(work).cancel)
        return self

    async def __aexit__(self, *_: object) -> None:
        # The body's exception is kept from the task group, which would wrap it in an exception group.
        await self._exit_stack.aclose()

    async def lease(
        self,
        path: str,
        headers: Mapping[str, str],
        body: Bytes,
        *,
        allowed: Allowed | None = None,
        sees_response: bool = True,
    ) -> Lease:
        """Read an inference request, tokenize it if that helps, choose a worker and book its load there.

        `headers` are those of the client's that an engine may see. They also go to its tokenize route.
        Without `sees_response`, the end of the prefill is estimated, as for a request that is not streamed.
        """
        started, routing = time.perf_counter(), self._routing
        if path not in APIS and path not in self._engines_by_path:
            raise NotFound(f"{path!r:.200} is not routed; use one of: {', '.join(self.paths)}")
        request = ClientRequest(
            APIS.get(path, BY_LOAD), body, self.fleet, self._engines_by_path.get(path, ()), path
        )
        await self._pacer.wait()
        await self._read(request, headers)
        if request.salt or request.adapter:
            routing.bridge.learn(Scope(request.adapter, request.salt), request.adapter_id)
        earlier = request.api.follows(request.body)
        holder = await routing.stored.holder(earlier, headers) if earlier else None
        placement = Placement(routing, request, headers, started, holder, allowed, sees_response)
        prompts: Mapping[str, TokenPrompt] = {}
        if request.api.by_cache and not earlier:  # only the engine has the prompt of a stored response
            workers, before = placement.workers(), time.perf_counter()
            prompts = await self._tokenizer.prompts(request, workers, headers)
            placement.figures.tokenize_seconds = seconds = time.perf_counter() - before
            self.metrics.tokenize_seconds(workers[0].description.model).observe(seconds)
            await self._pacer.wait()  # an engine's answers come in bursts too
        longest = max(prompts.values(), key=lambda prompt: prompt.length, default=None)
        # Skip the prefix hashes unless the media are known: different images have the same placeholder tokens.
        hashes = (
            self._prefix_hashes(longest) if longest and (longest.media or not request.facts.has_media) else ()
        )
        is_blind = request.api.by_cache and not earlier and (request.facts.has_media or not longest)
        turns = request.turn_digests() if is_blind and not hashes else ()
        request.forget_parsed_prompt()
        return await placement.first_lease(prompts, hashes, turns)

    async def lease_stored(
        self, response_id: str, headers: Mapping[str, str], body: Bytes, *, allowed: Allowed | None = None
    ) -> Lease:
        """Lease the worker that has this stored response. If none has, any worker can say so in its own words."""
        return await self._lease_as_it_is(
            headers, body, await self._routing.stored.holder(response_id, headers), allowed
        )

    async def lease_listed(
        self, headers: Mapping[str, str], body: Bytes, worker: str | None, *, allowed: Allowed | None = None
    ) -> Lease:
        """Lease a worker for a route that the router knows nothing about: the named one, or else by load."""
        return await self._lease_as_it_is(
            headers, body, self.current_fleet().named(worker)[0] if worker else None, allowed
        )

    async def model_cards(self, headers: Mapping[str, str]) -> dict[str, Card]:
        """The fleet's models and adapters by name, each with the fields that its engines give it."""
        self._tracker.sync()
        return await self._routing.listings.cards(headers)

    async def job_for_prompt(
        self, request_id: str, prompt: TokenPrompt | HashPrompt, adapter: str | None, role: Role
    ) -> RoutingJob:
        """A job for the dispatcher, for a caller that tokenizes and forwards its requests itself."""

        def capable() -> Sequence[FleetWorker]:
            # The adapters of an engine with no URL were never discovered, so it may have any.
            return [
                w
                for w in self.fleet.serving(prompt.model)
                if not adapter or adapter in w.adapters or not w.url
            ]

        def workers() -> Sequence[FleetWorker]:
            if not (found := capable()):
                raise NotFound(f"no worker has the `lora_name` {adapter!r:.200}; see GET /workers")
            usable = [
                worker
                for worker in found
                if worker.description.role == role and self.dispatcher.is_usable(worker)
            ]
            return without_frozen(usable)

        self.check_model(prompt.model)
        if not capable():
            await self._routing.listings.refresh({})
        request = Request(request_id, prompt.length, hashes=self._prefix_hashes(prompt), role=role)
        return RoutingJob(request, workers, lambda: prompt.match(self.index))

    def current_fleet(self) -> Fleet:
        """The fleet as the index has it at this moment. `fleet` may be a quarter of a second behind."""
        return self._tracker.current()

    def check_health(self) -> None:
        """Raise Unavailable if only a restart can mend this router."""
        if self._follower.abandoned:
            raise Unavailable("the thread that keeps the index up to date has died; restart the router")

    def check_started(self) -> None:
        """Raise Unavailable unless the index has loaded, and the router is not stopping."""
        self.check_health()
        self._tracker.sync()
        if self.stopping:
            raise Unavailable("the router is stopping; use another")
        if not self._tracker.loaded:
            raise Unavailable("the index is not loaded yet; check the bridge and the bus address")

    def check_ready(self) -> None:
        """As `check_started`, and also unless some worker is healthy and not drained."""
        self.check_started()
        if not any(map(self.dispatcher.is_usable, self.fleet.workers.values())):
            raise Unavailable("no worker is usable; see GET /workers")

    def check_model(self, model: str) -> None:
        """Raise a RouterError unless some worker serves this model."""
        self._tracker.serving(model)

    def description(self, worker: str) -> Description | None:
        """The worker as the index has it at this moment."""
        return self._tracker.description(worker)

    async def _read(self, request: ClientRequest, headers: Mapping[str, str]) -> None:
        await request.read(headers.get("Content-Type", ""), self._offloader)
        request.resolve()
        if request.adapter or request.model not in self.fleet.models:
            try:
                request.capable_workers()
            except NotFound:  # the name may be that of an adapter that was loaded a moment ago
                await self._routing.listings.refresh(headers)
                request.resolve()
                request.capable_workers()

    async def _lease_as_it_is(
        self, headers: Mapping[str, str], body: Bytes, only: FleetWorker | None, allowed: Allowed | None
    ) -> Lease:
        started, request = time.perf_counter(), ClientRequest(LISTED, body, self.fleet)
        if not only:
            await self._read(request, headers)
        return await Placement(self._routing, request, headers, started, only, allowed).first_lease({}, ())

    def _prefix_hashes(self, prompt: TokenPrompt | HashPrompt) -> Sequence[int]:
        """The hashes by which the selector sees that requests in flight share a prefix."""
        model = self.fleet.serving(prompt.model)[0].description.model
        return prompt.hashes(self.dispatcher.selector.settings.hash_tokens, model, self._secret)
