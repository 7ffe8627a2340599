"""The engines' routes: lease a worker from the core and relay the request to it, or list the models."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from multidict import CIMultiDict

from kvbus.router.core.errors import InvalidRequest
from kvbus.router.core.router import RouterCore
from kvbus.router.proxy.relay import Relay
from kvbus.router.server import engine_routes, headers
from kvbus.router.server.engine_routes import EngineRoute, Kind, models_response
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.routes import Handler, Route

_JSON = dict[str, Any]


class ProxyRoutes:
    """`routes` are those that every router has. `listed` gives those that the operator adds."""

    def __init__(self, core: RouterCore, timeout: float, *, checks_client_keys: bool) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        self._core, self._relay, self._without_keys = core, Relay(core.engines, timeout), checks_client_keys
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

    async def forward(self, request: Request) -> Response | None:
        """The engines' route, served by the best worker."""
        return await self._relay.forward(
            request, await self._core.lease(request.path, self._headers(request), request.body)
        )

    async def stored(self, request: Request) -> Response | None:
        """The engines' route, served by the worker that has this response."""
        lease = await self._core.lease_stored(request.parameters["id"], self._headers(request), request.body)
        return await self._relay.forward(request, lease)

    async def passed(self, request: Request) -> Response | None:
        """The engines' route, served by the worker in X-Kvbus-Worker, or else by any."""
        worker = unquote(request.headers.get(headers.WORKER_HEADER, ""))
        return await self._relay.forward(
            request, await self._core.lease_listed(self._headers(request), request.body, worker)
        )

    async def administered(self, request: Request) -> Response | None:
        """The engines' administrative route, served by the worker in X-Kvbus-Worker."""
        # Putting whichever engine is least loaded to sleep is never what an operator means.
        urls = {worker.url for worker in self._core.current_fleet().workers.values()}
        if len(urls) > 1 and not request.headers.get(headers.WORKER_HEADER):
            raise InvalidRequest(
                f"there are several engines; name one in the header {headers.WORKER_HEADER}, from GET /workers"
            )
        return await self.passed(request)

    async def models(self, request: Request) -> Response:
        """The fleet's models and adapters, with the fields that the engines give them."""
        return models_response(await self._core.model_cards(self._headers(request)))

    async def model(self, request: Request) -> Response:
        """One model or adapter."""
        cards = await self._core.model_cards(self._headers(request))
        return models_response(cards, request.parameters["name"])

    def _headers(self, request: Request) -> CIMultiDict[str]:
        return headers.for_engine(request.headers, request.version, without_keys=self._without_keys)


def _route(route: EngineRoute, handler: Handler) -> Route:
    takes = _JSON if route.kind == "inference" else None
    return Route(route.method, route.path, handler, takes, _JSON, audience="clients", proxied=True)
