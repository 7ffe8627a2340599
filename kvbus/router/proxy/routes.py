"""The OpenAI routes: lease a worker from the core, relay the request to it, and list the models."""

from typing import Any
from urllib.parse import quote

from aiohttp import web

from kvbus.router.core.apis import APIS
from kvbus.router.core.errors import NotFound
from kvbus.router.core.lease import Lease
from kvbus.router.core.router import RouterCore
from kvbus.router.proxy.relay import Relay, RelayResult, forwarded
from kvbus.router.server.routes import Route, error_response, json_response, read_bytes

WORKER_HEADER, PREDICTION_HEADER = "X-Kvbus-Worker", "X-Kvbus-Predicted-Tokens"


class ProxyRoutes:
    def __init__(self, core: RouterCore, relay: Relay) -> None:
        self._core, self._relay = core, relay
        self.routes = [
            *(Route("POST", path, self.forward, dict[str, Any], dict[str, Any]) for path in APIS),
            Route("GET", "/v1/models", self.models, gives=dict[str, Any]),
            Route("GET", "/v1/models/{name:.+}", self.model, gives=dict[str, Any]),
        ]

    async def forward(self, request: web.Request) -> web.StreamResponse:
        """OpenAI's route, served by the best worker."""
        lease = await self._core.lease(request.path, forwarded(request.headers), await read_bytes(request))
        # Only a request that never reached an engine is safe to send to another.
        while (result := await self._send(request, lease)).outcome == "unreachable":
            lease = await lease.retry()
        if result.response is not None:
            return result.response
        status, what = (504, "gave no answer in time") if result.outcome == "stalled" else (502, "hung up")
        response = error_response(request.path, status, f"{lease.worker} {what}; it may have had the request")
        response.headers[WORKER_HEADER] = _header_text(lease.worker)
        return response

    async def models(self, request: web.Request) -> web.Response:
        """The fleet's models and adapters, in OpenAI's shape."""
        return json_response({"object": "list", "data": list(self._model_cards().values())})

    async def model(self, request: web.Request) -> web.Response:
        """One model or adapter, in OpenAI's shape."""
        name = request.match_info["name"]
        if card := self._model_cards().get(name):
            return json_response(card)
        raise NotFound(f"there is no model or adapter {name!r:.200}; GET /v1/models lists them")

    async def _send(self, request: web.Request, lease: Lease) -> RelayResult:
        with lease:
            added = {WORKER_HEADER: _header_text(lease.worker)}
            if lease.predicted_tokens is not None:
                added[PREDICTION_HEADER] = str(lease.predicted_tokens)
            outcome, response, advice = result = await self._relay.send(request, lease, added)
            if response is not None and response.status >= 500:
                outcome = "error"
            lease.end(outcome, accepted=response is not None and response.status < 400, advice=advice)
        return result

    def _model_cards(self) -> dict[str, dict[str, Any]]:
        fleet = self._core.current_fleet()
        parents = {**fleet.adapters, **dict.fromkeys(fleet.models)}
        return {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "kvbus", "parent": parent}
            for name, parent in sorted(parents.items(), key=lambda card: (card[1] or "", card[0]))
        }


def _header_text(name: str) -> str:
    """A worker's name is an operator's text, so anything that is unsafe in a header is percent-encoded."""
    return quote(name, safe="/:[]@", errors="replace")
