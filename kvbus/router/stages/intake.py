"""Reads a request: its tenant, API, model, adapter, salt, priority and session, and any worker that it must have."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvbus.http.errors import InvalidRequest, NotFound, Unavailable
from kvbus.http.pacing import Pacer
from kvbus.plugin import Scope
from kvbus.router.aliases import Aliases
from kvbus.router.context import RequestContext
from kvbus.router.eligibility.workers import Eligibility, keeping_tenants_apart
from kvbus.router.fleet.fleet import ScaledToZero
from kvbus.router.fleet.listings import ModelListings
from kvbus.router.fleet.own_bridge import OwnBridge
from kvbus.router.fleet.stored_responses import StoredResponses
from kvbus.router.fleet.tracking import FleetTracker
from kvbus.router.fleet.unserved import UnservedRequests
from kvbus.router.sessions import session_of
from kvbus.router.tenant_names import Tenants
from kvbus.upstream import priority
from kvbus.upstream.apis import APIS, BY_LOAD, LISTED
from kvbus.upstream.offload import Offloader
from kvbus.upstream.plugin_calls import inference_paths
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tenant import Tenant
from kvbus.upstream.tenant_rules import TenantRules


@dataclass(frozen=True, kw_only=True)
class Intake:
    tracker: FleetTracker
    eligibility: Eligibility
    listings: ModelListings
    stored: StoredResponses
    unserved: UnservedRequests
    offloader: Offloader
    pacer: Pacer
    bridge: OwnBridge | None
    session_header: str | None  # in which clients name their conversations
    secret: bytes = field(repr=False)  # of the canonical hash
    tenants: Tenants
    aliases: Aliases
    keeps_hints: bool  # whether clients' engine hints reach aggregated workers
    paths: list[str] = field(default_factory=inference_paths)

    async def read(self, request: RequestContext) -> None:
        tenant = self.tenants.identify(request)
        if request.kind == "inference":
            await self._read_inference(request, tenant)
        else:
            await self._read_as_it_is(request, tenant)
        if (only := request.only_worker) and request.allows and not request.allows(only):
            raise Unavailable(f"only {only.name} can serve this request, and it is not among those allowed")

    async def read_reservation(self, request: RequestContext) -> None:
        assert request.reservation
        self.tracker.catch_up()
        with self._counting_unserved():
            self.tracker.serving(request.reservation.prompt.model)
        if not self.eligibility.with_adapter_of(request.reservation):
            await self.listings.refresh({})
        if (name := request.reservation.worker) is not None and name not in self.tracker.fleet.workers:
            raise NotFound(f"there is no `worker` {name!r:.200}; GET /workers lists them")

    async def _read_inference(self, request: RequestContext, tenant: Tenant | None) -> None:
        if request.route not in self.paths:
            raise NotFound(f"this path is not routed; use one of: {', '.join(self.paths)}")
        is_shared = request.route in self.tenants.shared_paths
        rules = TenantRules(tenant, request.route, may_share_cache=is_shared) if tenant else None
        body = request.body = RequestBody(
            APIS.get(request.route, BY_LOAD),
            request.raw_body,
            request.route,
            tenant_rules=rules,
            keeps_hints=self.keeps_hints,
        )
        request.raw_body = b""
        # Without this, a burst would starve a bridge in this process, which would then hide its workers' caches.
        await self.pacer.wait()
        self.tracker.catch_up()
        await self._read_body(request)
        is_set_by_router = request.assigned_priority is not None or request.allowance.highest_priority < 0
        if is_set_by_router or priority.is_given(body.fields, request.headers):
            body.priority = priority.read(
                body.fields,
                request.headers,
                engines={worker.engine for worker in self.eligibility.capable(body)},
                assigned=request.assigned_priority,
                highest=request.allowance.highest_priority,
            )
        if self.bridge and (body.salt or body.adapter):
            self.bridge.learn(Scope(body.adapter, body.salt), body.adapter_id)
        if earlier := body.follows:
            request.only_worker = await self.stored.holder(earlier, tenant, request.headers)
            if request.only_worker:
                keeping_tenants_apart(body, [request.only_worker])
        request.goes_by_cache = body.api.by_cache and not earlier  # only the engine has a stored prompt
        if body.api.by_cache:
            request.session = session_of(body, request.headers, self.session_header, self.secret)

    async def _read_as_it_is(self, request: RequestContext, tenant: Tenant | None) -> None:
        """If no worker has the stored response that it is about, any worker can say so in its own words."""
        rules = TenantRules(tenant, request.route, may_share_cache=True) if tenant else None
        request.body = RequestBody(LISTED, request.raw_body, tenant_rules=rules, keeps_hints=self.keeps_hints)
        request.raw_body = b""
        if request.response_id:
            request.only_worker = await self.stored.holder(request.response_id, tenant, request.headers)
        elif request.worker_name:
            request.only_worker = self.tracker.current().named(request.worker_name)[0]
        if not request.only_worker:
            await self._read_body(request)
        elif request.body.raw:  # it may have hints, or a salt
            await self._parse(request)
            request.body.read_salt()

    async def _parse(self, request: RequestContext) -> None:
        await request.body.read(request.headers.get("Content-Type", ""), self.offloader)
        if request.hold_parsed:
            request.hold_parsed(request.body.parsed_bytes)

    async def _read_body(self, request: RequestContext) -> None:
        body = request.body
        await self._parse(request)
        self._resolve(request)
        if body.adapter or body.model not in self.tracker.fleet.models:
            with self._counting_unserved(is_demand=request.kind == "inference"):
                try:
                    self.eligibility.capable(body)
                except NotFound:  # the name may be that of an adapter that was loaded a moment ago
                    await self.listings.refresh(request.headers)
                    self._resolve(request)
                    self.eligibility.capable(body)

    @contextmanager
    def _counting_unserved(self, *, is_demand: bool = True) -> Iterator[None]:
        try:
            yield
        except ScaledToZero as error:
            if is_demand:
                self.unserved.note(error.model)
            raise

    def _resolve(self, request: RequestContext) -> None:
        body = request.body
        # The first worker may have appeared since the last sync.
        fleet = self.tracker.fleet if self.tracker.fleet.models else self.tracker.current()

        def meaning(name: str) -> str:
            if request.rewrite_model:
                name = request.rewrite_model(name)
            return name and self.aliases.meaning(name, fleet)

        body.resolve(fleet.models, fleet.adapters, meaning)
        body.model = body.model or fleet.only_model()
        if body.model is None and fleet.workers and body.api is not LISTED:
            raise InvalidRequest("`model` is missing, and there are several; GET /v1/models lists them")
