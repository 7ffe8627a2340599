"""Puts the director, its stages and its observers together, and follows the fleet in the background."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Self

from kvbus.analytics.causes.explainer import Explainer
from kvbus.analytics.causes.history import BlockHistory
from kvbus.consumer.index import Index
from kvbus.http.client.pool import HttpClient
from kvbus.http.errors import NotFound, Unavailable
from kvbus.http.pacing import Pacer
from kvbus.router.aliases import Aliases
from kvbus.router.director import Director
from kvbus.router.eligibility.workers import Eligibility
from kvbus.router.evidence.witness import Witness
from kvbus.router.fleet.engines import FleetEngines
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.freezes import FreezeWatch
from kvbus.router.fleet.listings import Card, ModelListings
from kvbus.router.fleet.own_bridge import OwnBridge
from kvbus.router.fleet.probes import Probes
from kvbus.router.fleet.stored_responses import StoredResponses
from kvbus.router.fleet.tracking import FleetTracker
from kvbus.router.fleet.unserved import UnservedRequests
from kvbus.router.lease import LeaseServices
from kvbus.router.observers.access_log import AccessLog
from kvbus.router.observers.health import WorkerHealth
from kvbus.router.observers.load import LoadMetrics
from kvbus.router.observers.metrics import RouterMetrics
from kvbus.router.observers.predictions import PredictionCheck
from kvbus.router.observers.report import CacheReport
from kvbus.router.observers.trace_file import TraceFile
from kvbus.router.stages.admission import Admission
from kvbus.router.stages.intake import Intake
from kvbus.router.stages.placement import Placement
from kvbus.router.stages.retries import Retries
from kvbus.router.stages.tokenizing import Tokenizing
from kvbus.router.tenant_names import Tenants
from kvbus.router.tracing import Tracing
from kvbus.selection import Selector
from kvbus.selection.dispatcher import Dispatcher
from kvbus.upstream.offload import Offloader
from kvbus.upstream.plugin_calls import guard_policy
from kvbus.upstream.tokenizer import long_prompts
from kvbus.upstream.tokenizer.local import LocalTokenizer
from kvbus.upstream.tokenizer.tokenizer import Tokenizer
from kvbus.upstream.worker import split_model_name


@dataclass(frozen=True, kw_only=True)
class CoreSettings:
    """What a core needs besides its index."""

    selector: Selector
    tokenize_timeout: float  # seconds, after which a request is routed by load
    local_tokenizers: Mapping[str, LocalTokenizer] = field(default_factory=dict)
    prefer_local: bool = False  # whether to try those before asking an engine
    kept_token_bytes: int = long_prompts.DEFAULT_BYTES  # the room for the tokens of long conversations
    bridge: OwnBridge | None = None
    secret: bytes = field(default=b"", repr=False)  # of the canonical hash
    read_engine_key: Callable[[], str] = str  # for engines whose key the bridge does not have
    checks_client_keys: bool = False  # if so, an engine is sent its own key with each request
    clock: Callable[[], float] = time.monotonic
    splits_requests: bool = True  # False if the front end can have no hand-off run
    session_header: str | None = None  # in which clients name their conversations
    tenant_header: str | None = None  # in which a gateway names each request's tenant
    shared_paths: Collection[str] = ()  # which tenants may use even if the engine drops their salt there
    keeps_hints: bool = False  # whether clients' engine hints reach aggregated workers
    aliases: Aliases = field(default_factory=Aliases)
    trace: TraceFile | None = None
    access_log: AccessLog | None = None
    tracing: Tracing | None = None


class RouterCore:
    """What every front end shares. It runs on one event loop, and only within `async with`.

    Attributes:
        engines: Sends requests to engines, for a front end that forwards them itself.
        stopping: Set this when the process is about to end, so that `check_ready` fails.
    """

    def __init__(self, index: Index, settings: CoreSettings) -> None:
        bridge, clock, selector = settings.bridge, settings.clock, settings.selector
        selector.policy = guard_policy(selector.policy)
        self.index = index
        self.settings = settings
        self.stopping = False
        self._http = HttpClient()
        self._offloader = Offloader()
        self._exit_stack = AsyncExitStack()
        self.fleet = Fleet()
        self.tenants = Tenants(settings.secret, settings.tenant_header, settings.shared_paths)
        self.dispatcher = Dispatcher(selector, clock, index.follower)
        self.engines = FleetEngines(
            self._http,
            self.fleet,
            bridge,
            read_key=settings.read_engine_key,
            replaces_keys=settings.checks_client_keys,
            clock=clock,
        )
        self.tracker = FleetTracker(
            index=index,
            follower=index.follower,
            fleet=self.fleet,
            dispatcher=self.dispatcher,
            bridge=bridge,
            engines=self.engines,
            clock=clock,
        )
        self.probes = Probes(fleet=self.fleet, engines=self.engines, clock=clock)
        self.freezes = FreezeWatch(fleet=self.fleet, http=self._http, probes=self.probes)
        self.eligibility = Eligibility(
            fleet=self.fleet,
            index=index,
            clock=clock,
            hash_tokens=selector.settings.hash_tokens,
            secret=settings.secret,
            splits_requests=settings.splits_requests,
        )
        self.metrics = RouterMetrics(index, self.fleet, self.dispatcher)
        self._unserved = UnservedRequests(self.fleet, clock)
        self.metrics.registry.register(self._unserved)
        self.metrics.registry.register(LoadMetrics(self.fleet, self.dispatcher))
        self._history = BlockHistory(index.follower.description)
        index.follower.watcher = self._history
        self.cache_report = CacheReport(self._history, self.fleet, self.dispatcher)
        self.metrics.registry.register(self.cache_report)
        self._witness = Witness(index.follower, clock)
        self._listings = ModelListings(self.fleet, self.engines, bridge)
        self.director = self._make_director(settings)
        if settings.tracing:
            self.director = settings.tracing.wrap(self.director)
            self._exit_stack.callback(settings.tracing.close)
        self.paths = self.director.intake.paths

    def _make_director(self, settings: CoreSettings) -> Director:
        eligibility, clock, trace = self.eligibility, settings.clock, settings.trace
        pacer = Pacer()
        stored = StoredResponses(self.fleet, self.engines)
        tokenizer = Tokenizer(
            self.engines,
            self._offloader,
            settings.local_tokenizers,
            prefer_local=settings.prefer_local,
            kept_bytes=settings.kept_token_bytes,
        )
        self._exit_stack.callback(tokenizer.close)
        leg_observers = [
            WorkerHealth(self.fleet, clock).observe,
            PredictionCheck(self.fleet, self.metrics, self._witness, clock).observe,
            self.metrics.observe_leg,
        ]
        if trace:
            trace.start(settings.secret, self.cache_report.fleet_shape)
        return Director(
            intake=Intake(
                tracker=self.tracker,
                eligibility=eligibility,
                listings=self._listings,
                stored=stored,
                unserved=self._unserved,
                offloader=self._offloader,
                pacer=pacer,
                bridge=settings.bridge,
                session_header=settings.session_header,
                secret=settings.secret,
                tenants=self.tenants,
                aliases=settings.aliases,
                keeps_hints=settings.keeps_hints,
            ),
            tokenizing=Tokenizing(
                tokenizer=tokenizer,
                timeout=settings.tokenize_timeout,
                secret=settings.secret,
                eligibility=eligibility,
                pacer=pacer,
                clock=clock,
            ),
            admission=Admission(eligibility=eligibility, dispatcher=self.dispatcher),
            placement=Placement(
                fleet=self.fleet,
                eligibility=eligibility,
                dispatcher=self.dispatcher,
                engines=self.engines,
                bridge=settings.bridge,
                witness=self._witness,
                explainer=Explainer(self.index.follower.canonical, self.index.follower.index, self._history),
                hash_for_trace=trace.hash_prompt if trace else None,
            ),
            retries=Retries(
                eligibility=eligibility, listings=self._listings, dispatcher=self.dispatcher, clock=clock
            ),
            services=LeaseServices(
                fleet=self.fleet, dispatcher=self.dispatcher, stored=stored, observers=leg_observers
            ),
            observers=[
                each.observe for each in (self.metrics, self.cache_report, settings.access_log, trace) if each
            ],
        )

    async def __aenter__(self) -> Self:
        self.tracker.sync()
        if self.settings.access_log:
            self.settings.access_log.start()
        for resource in (self.settings.access_log, self.settings.trace, self._http, self._offloader):
            if resource:
                self._exit_stack.callback(resource.close)
        # A task group ends the body of the `async with` if one of its tasks fails.
        tasks = await self._exit_stack.enter_async_context(asyncio.TaskGroup())
        for work in (
            self.tracker.keep_in_sync(),
            self.probes.run(),
            self.freezes.run(),
            self._listings.run(),
            self._witness.run(),
        ):
            self._exit_stack.callback(tasks.create_task(work).cancel)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.dispatcher.selector.turns.close()
        # The body's exception is kept from the task group, which would wrap it in an exception group.
        await self._exit_stack.aclose()

    async def model_cards(self, headers: Mapping[str, str]) -> dict[str, Card]:
        """The fleet's models, adapters and aliases by name, each with the fields that its engines give it."""
        self.tracker.sync()
        cards = await self._listings.cards(headers)
        aliases = self.settings.aliases
        for name in aliases.names:
            with suppress(NotFound):
                model, adapter = split_model_name(aliases.meaning(name, self.fleet), cards, {})
                if card := cards.get(adapter or model):
                    cards.setdefault(name, card | {"id": name})
        return cards

    def check_health(self) -> None:
        """Raise Unavailable if only a restart can mend this router."""
        if self.index.follower.abandoned:
            raise Unavailable("the thread that keeps the index up to date has died; restart the router")

    def check_started(self) -> None:
        """Raise Unavailable unless the index has loaded, and the router is not stopping."""
        self.check_health()
        self.tracker.sync()
        if self.stopping:
            raise Unavailable("the router is stopping; use another")
        if not self.tracker.loaded:
            raise Unavailable("the index is not loaded yet; check the bridge and the bus address")

    def check_ready(self) -> None:
        """As `check_started`, and also unless some worker is healthy and not drained."""
        self.check_started()
        workers = self.fleet.workers.values()
        # Only a router that gets requests can show an autoscaler the demand for a pool with no Pods.
        is_scaled_to_zero = self.fleet.pools and all(worker.description.drained for worker in workers)
        if not (is_scaled_to_zero or any(worker.is_usable for worker in workers)):
            raise Unavailable("no worker is usable; see GET /workers")
