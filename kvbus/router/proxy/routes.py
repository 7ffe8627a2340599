"""The engines' routes: relay a request to a worker, or list the models."""

from collections.abc import Awaitable, Sequence
from typing import Any

from multidict import CIMultiDict

from kvbus.http.errors import InvalidRequest
from kvbus.http.server.body_budget import BodyBudget
from kvbus.http.server.messages import Response
from kvbus.router.context import Kind
from kvbus.router.core import RouterCore
from kvbus.router.frontend import engine_routes, headers
from kvbus.router.frontend.engine_routes import EngineRoute, models_response
from kvbus.router.proxy.relay import Relay
from kvbus.router.server.routes import Call, Handler, Route

_JSON = dict[str, Any]


class ProxyRoutes:
    """`routes` are those that every router has. `listed` gives those that the operator adds."""

    def __init__(self, core: RouterCore, bodies: BodyBudget, timeout: float) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        self._core = core
        self._bodies = bodies
        self._relay = Relay(core.director, core.engines, timeout)
        handlers: dict[Kind, Handler] = {
            "inference": self.forward,
            "stored": self.stored,
            "passed": self.passed,
            "models": self.models,
            "model": self.model,
        }
        self.routes = [_route(each, handlers[each.kind]) for each in engine_routes.standard(core.paths)]

    def listed(self, routes: Sequence[EngineRoute], *, for_clients: bool) -> list[Route]:
        """Routes that pass these on to an engine as they are."""
        if for_clients:
            return [_route(each, self.passed) for each in routes]
        return [_route(each, self.administered)._replace(audience="operators") for each in routes]

    async def forward(self, call: Call) -> Response | None:
        """The engines' route, served by the best worker."""
        return await self._relay_as("inference", call)

    async def stored(self, call: Call) -> Response | None:
        """The engines' route, served by the worker that has this response."""
        return await self._relay_as("stored", call)

    async def passed(self, call: Call) -> Response | None:
        """The engines' route, served by the worker in X-Kvbus-Worker, or else by any."""
        return await self._relay_as("passed", call)

    async def administered(self, call: Call) -> Response | None:
        """The engines' administrative route, served by the worker in X-Kvbus-Worker."""
        # Putting whichever engine is least loaded to sleep is never what an operator means.
        urls = {worker.url for worker in self._core.tracker.current().workers.values()}
        if len(urls) > 1 and not call.request.headers.get(headers.WORKER_HEADER):
            raise InvalidRequest(
                f"there are several engines; name one in the header {headers.WORKER_HEADER}, from GET /workers"
            )
        return await self.passed(call)

    async def models(self, call: Call) -> Response:
        """The fleet's models and adapters, with the fields that the engines give them."""
        return models_response(await self._core.model_cards(self._headers_for_engine(call)), call.request)

    async def model(self, call: Call) -> Response:
        """One model or adapter."""
        cards = await self._core.model_cards(self._headers_for_engine(call))
        return models_response(cards, call.request, call.request.parameters["name"])

    def _relay_as(self, kind: Kind, call: Call) -> Awaitable[Response | None]:
        request, context = call.request, call.context
        assert context
        engine_routes.fill_context(context, kind, request, self._headers_for_engine(call), self._bodies)
        return self._relay.forward(request, context)

    def _headers_for_engine(self, call: Call) -> CIMultiDict[str]:
        without_keys = self._core.settings.checks_client_keys
        return headers.for_engine(call.request.headers, call.request.version, without_keys=without_keys)


def _route(route: EngineRoute, handler: Handler) -> Route:
    takes = _JSON if route.kind == "inference" else None
    return Route(route.method, route.path, handler, takes, _JSON, audience="clients", proxied=True)
