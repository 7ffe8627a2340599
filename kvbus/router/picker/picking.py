"""Leases a worker from the director for a gateway's request, and words the lease as the gateway needs it."""

import math
import re
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from multidict import CIMultiDict
from prometheus_client import Counter

from kvbus.http.errors import Unavailable
from kvbus.http.server.body_budget import BodyBudget
from kvbus.http.server.messages import HeldRequest, Response
from kvbus.http.server.paths import without_patterns
from kvbus.router.context import RequestContext
from kvbus.router.core import RouterCore
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.frontend import engine_routes
from kvbus.router.frontend.engine_routes import EngineRoute
from kvbus.router.frontend.headers import ID_HEADER, TOKEN_HEADER, WORKER_HEADER, for_engine, give_id
from kvbus.router.lease import Lease
from kvbus.router.picker import destination_only, flow_control
from kvbus.router.picker.addresses import Endpoint, Subset
from kvbus.router.picker.directory import Directory
from kvbus.router.picker.model_rewrites import RequestRewrite, ResponseRewrite
from kvbus.router.picker.reading import DESTINATION
from kvbus.router.picker.replies import Pick
from kvbus.router.picker.route_table import RouteTable
from kvbus.router.server.cors import Cors
from kvbus.upstream.plugin_calls import routing_headers

PREFILL_HEADER = "x-prefiller-host-port"

# A gateway or a sidecar connects to the address in one of these, so a client must never choose it. llm-d has
# several such headers, which end in the same way, and its older sidecars read x-prefiller-url.
_STEERING = re.compile(rf"{DESTINATION}.*|x-.*-hosts?-ports?|x-prefiller-.*")


class GatewayRequest(HeldRequest):
    """A client's request, as far as the gateway has sent it."""

    def __init__(self, headers: CIMultiDict[str], subset: Subset | None) -> None:
        self.method, self.path = headers.get(":method", ""), headers.get(":path", "").partition("?")[0]
        super().__init__(CIMultiDict([pair for pair in headers.items() if not pair[0].startswith(":")]))
        self.subset = subset
        self.takes_only_destination = ":path" not in headers  # see destination_only.py
        self.rewrite: RequestRewrite | None = None
        self.route: EngineRoute | None = None
        self.context: RequestContext | None = None  # once it has a route


class Picker:
    """What all the requests share. `fallbacks` is the most endpoints to give after the first."""

    def __init__(
        self,
        core: RouterCore,
        *,
        client_routes: Sequence[str],
        cors: Cors,
        fallbacks: int,
        bodies: BodyBudget,
        max_body: int,
    ) -> None:
        self.core = core
        self.bodies = bodies
        self.max_body = max_body
        self.directory = Directory(core.fleet)
        self.last_asked_at = -math.inf
        self._cors = cors
        self._fallbacks = fallbacks
        routes = engine_routes.standard(core.paths)
        routes += engine_routes.listed("--client-route", client_routes, [route.path for route in routes])
        self._routes = RouteTable(routes)
        self._listed_models: object = None  # `Fleet.models` when `_own_headers` was made
        self._own_headers: set[str] = set()
        self._served_elsewhere = Counter(
            "kvbus_picker_served_elsewhere",
            "Requests that the gateway sent to another endpoint than the picked one.",
            ("endpoint",),
            registry=core.metrics.registry,
        )

    def admit(self, request: GatewayRequest) -> RequestContext:
        """Find the request's route and give it a context, or raise a RequestError."""
        engine_routes.refuse_websocket(request.headers)
        if request.takes_only_destination:
            destination_only.check_has_no_tenants(self.core.settings.tenant_header)
            request.route = destination_only.ANY_ROUTE  # until its body shows more
            request.method = request.method or request.route.method
        else:
            request.route, request.parameters = self._routes.find(request.method, request.path)
            request.path = request.route.path  # an error takes its shape from this
        request_id = give_id(request.headers) if self.core.settings.access_log else ""
        route = without_patterns(request.route.path)
        request.context = RequestContext(method=request.method, route=route, id=request_id)
        if "Origin" in request.headers:
            self._cors.check(request.headers["Origin"])
        return request.context

    def forbidden_headers(self, request: GatewayRequest) -> set[str]:
        """The names of the client's headers that must not get past the gateway."""
        fleet = self.core.fleet
        if self._listed_models is not fleet.models:
            self._listed_models = fleet.models
            ranks = (name for worker in fleet.workers.values() for name in worker.description.headers)
            self._own_headers = {n.lower() for n in (*ranks, *routing_headers(), TOKEN_HEADER, WORKER_HEADER)}
        names = map(str.lower, request.headers)
        return {name for name in names if name in self._own_headers or _STEERING.fullmatch(name)}

    async def lease(self, request: GatewayRequest) -> Lease | Response:
        """Book a worker for an admitted request whose body is whole, or answer it for the whole fleet."""
        assert request.route
        assert request.context
        if request.takes_only_destination:
            request.route = destination_only.route_of(request.body)
            request.context.route = request.route.path
            request.context.may_split = False
        core, kind, context = self.core, request.route.kind, request.context
        headers = for_engine(request.headers, "1.1", without_keys=False)
        for name in self.forbidden_headers(request):
            headers.popall(name, None)
        if kind in ("models", "model"):
            asked = unquote(request.parameters["name"]) if kind == "model" else None
            return engine_routes.models_response(await core.model_cards(headers), request, asked)

        engine_routes.fill_context(context, kind, request, headers, self.bodies)
        if kind == "inference":
            context.rewrite_model = request.rewrite = RequestRewrite(core.fleet, request.headers)
            context.fairness_id = flow_control.fairness_id(request.headers)
            context.assigned_priority = flow_control.objective_priority(core.fleet, request.headers)
        subset = request.subset
        context.allows = lambda worker: self.directory.endpoint(worker, subset) is not None
        context.allows_all = lambda: subset is None and self.directory.has_every_address()
        await self.directory.catch_up()
        return await core.director.route(context)

    def pick(self, request: GatewayRequest, lease: Lease) -> Pick:
        worker = lease.worker
        if not (first := self.directory.endpoint(worker, request.subset)):
            raise Unavailable(f"{worker.name} has just lost its address; try again")
        if request.takes_only_destination:
            steering = {name for name in self.forbidden_headers(request) if _STEERING.fullmatch(name)}
            hints = {
                name.lower()
                for name in lease.request.body.hint_headers_for(worker)
                if name in request.headers
            }
            destination_only.check_needs_no_change(lease, (steering | hints) - {DESTINATION})
        others = self._fallbacks_for(lease) if self._fallbacks and not request.takes_only_destination else ()
        endpoints = [first, *(self.directory.endpoint(other, request.subset) for other in others)]
        headers = {name.lower(): value for name, value in worker.headers.items()}
        for name, value in lease.request.body.priority_headers_for(worker).items():
            headers[name.lower()] = value
        headers.update(lease.request.trace_headers or {})
        if lease.request.id:
            headers[ID_HEADER.lower()] = lease.request.id
        if prefill := lease.request.prefill_leg:
            # The sidecar that connects there can look a name up itself.
            found = self.directory.endpoint(prefill.worker)
            headers[PREFILL_HEADER] = str(found or urlsplit(prefill.worker.url).netloc.rpartition("@")[2])
        removed = self.forbidden_headers(request) - {DESTINATION, *headers}
        if lease.request.asks_for_usage and "Accept-Encoding" in request.headers:
            removed.add("accept-encoding")
        is_body_changed = len(lease.body) != 1 or lease.body[0] is not request.body
        if "Content-Encoding" in request.headers and request.body:  # it has been decompressed
            removed, is_body_changed = removed | {"content-encoding"}, True
        if is_body_changed and "Content-Length" in request.headers:
            headers["content-length"] = str(sum(map(len, lease.body)))
        destination = ",".join(str(each) for each in dict.fromkeys(endpoints) if each)
        return Pick(destination, headers, removed, lease.body, is_body_changed)

    def response_rewrite(self, request: GatewayRequest, lease: Lease) -> ResponseRewrite | None:
        """What gives the response the client's own name for the model, if that was rewritten."""
        if not (request.rewrite and request.rewrite.asked):
            return None
        return ResponseRewrite(lease.request.body.model_name_for(lease.worker), request.rewrite.asked)

    def follow(self, lease: Lease, served: Endpoint | None) -> Lease | None:
        """The lease on the worker that really served. If that is none of the fleet's, the booking ends."""
        picked = lease.worker
        if not served or self.directory.is_at(picked, served):
            return lease
        there = [w for w in self.core.fleet.workers.values() if self.directory.is_at(w, served)]
        self._served_elsewhere.labels("known" if there else "unknown").inc()
        if not there:
            lease.end("abandoned")
            return None
        # The request still had the picked worker's rank header, so the rank that answers to it has served.
        return self.core.director.move(
            lease, next((w for w in there if w.headers == picked.headers), there[0])
        )

    def _fallbacks_for(self, lease: Lease) -> list[FleetWorker]:
        """Other engines that could be sent the very same request, least loaded first."""
        loads = self.core.dispatcher.loads()
        alike = self.core.eligibility.alike(lease.request, lease.worker)
        return sorted(alike, key=lambda worker: loads[worker.name].requests)[: self._fallbacks]
