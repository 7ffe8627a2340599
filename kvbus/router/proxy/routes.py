"""The engines' routes: lease a worker from the core and relay the request to it, or list the models."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from multidict import CIMultiDict

from kvbus.base.errors import KvbusError
from kvbus.router.core.errors import InvalidRequest, NotFound
from kvbus.router.core.router import RouterCore
from kvbus.router.core.stored_responses import ID_PATTERN
from kvbus.router.proxy import headers
from kvbus.router.proxy.relay import Relay
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.routes import Handler, Route, json_response

_JSON = dict[str, Any]
_STORED = f"/v1/responses/{{id:{ID_PATTERN}}}"


class ProxyRoutes:
    """`routes` are those that every router has. `listed` gives those that the operator adds."""

    def __init__(self, core: RouterCore, timeout: float, *, checks_client_keys: bool) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        self._core, self._relay, self._without_keys = core, Relay(core.engines, timeout), checks_client_keys
        self.routes = [
            *(_route("POST", path, self.forward, _JSON) for path in core.paths),
            _route("GET", _STORED, self.stored),
            _route("DELETE", _STORED, self.stored),
            _route("POST", f"{_STORED}/cancel", self.stored),
            _route("GET", f"{_STORED}/input_items", self.stored),
            _route("GET", "/version", self.passed),
            *(
                _route(method, path, handler)
                for path, handler in (("/v1/models", self.models), ("/v1/models/{name:.+}", self.model))
                for method in ("GET", "HEAD")
            ),
        ]

    def listed(self, paths: Sequence[str], *, for_clients: bool) -> list[Route]:
        """Routes that pass these paths on to an engine as they are."""
        handler = self.passed if for_clients else self.administered
        routes = [
            _route(method, path, handler) for path in paths for method in ("GET", "POST", "PUT", "DELETE")
        ]
        return routes if for_clients else [route._replace(audience="operators") for route in routes]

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
        cards = await self._core.model_cards(self._headers(request))
        return json_response({"object": "list", "data": list(cards.values())})

    async def model(self, request: Request) -> Response:
        """One model or adapter."""
        name = request.parameters["name"]
        if card := (await self._core.model_cards(self._headers(request))).get(name):
            return json_response(card)
        raise NotFound(f"there is no model or adapter {name!r:.200}; GET /v1/models lists them")

    def _headers(self, request: Request) -> CIMultiDict[str]:
        return headers.for_engine(request.headers, request.version, without_keys=self._without_keys)


def check_listed(flag: str, paths: Sequence[str], taken: Sequence[Route]) -> None:
    """Raise a KvbusError unless each path is a plain one that the router does not serve already."""
    for path in paths:
        if not re.fullmatch(r"(/[A-Za-z0-9_-][A-Za-z0-9_.:-]*)+", path):
            raise KvbusError(f"{flag} {path!r} is not a plain path; write it like /reset_prefix_cache")
        if path == "/openapi.json" or any(route.path == path for route in taken):
            raise KvbusError(f"{flag} {path} is a route of the router already; leave it out")


def _route(method: str, path: str, handler: Handler, takes: Any = None) -> Route:
    return Route(method, path, handler, takes, _JSON, audience="clients", proxied=True)
