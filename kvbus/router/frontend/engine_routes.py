"""Which of the engines' routes a client may use, whichever front end it comes through. No I/O."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from kvbus.base.errors import KvbusError
from kvbus.http.errors import NotFound, WrongProtocol
from kvbus.http.server.body_budget import BodyBudget
from kvbus.http.server.messages import HeldRequest, Response, json_response
from kvbus.router.context import Kind, RequestContext
from kvbus.router.fleet.listings import Card
from kvbus.router.fleet.stored_responses import ID_PATTERN
from kvbus.router.frontend.headers import WORKER_HEADER

_STORED = f"/v1/responses/{{id:{ID_PATTERN}}}"


class EngineRoute(NamedTuple):
    method: str
    path: str  # as in `Route`
    kind: Kind


def standard(inference_paths: Iterable[str]) -> list[EngineRoute]:
    """The routes that need no option. None of them administers an engine."""
    return [
        *(EngineRoute("POST", path, "inference") for path in inference_paths),
        EngineRoute("GET", _STORED, "stored"),
        EngineRoute("DELETE", _STORED, "stored"),
        EngineRoute("POST", f"{_STORED}/cancel", "stored"),
        EngineRoute("GET", f"{_STORED}/input_items", "stored"),
        EngineRoute("GET", "/version", "passed"),
        *(EngineRoute(method, "/v1/models", "models") for method in ("GET", "HEAD")),
        *(EngineRoute(method, "/v1/models/{name:.+}", "model") for method in ("GET", "HEAD")),
    ]


def listed(flag: str, paths: Sequence[str], taken: Iterable[str]) -> list[EngineRoute]:
    """The routes for the paths that an operator gave in `flag`. A bad or `taken` one is a KvbusError."""
    served = set(taken)
    for path in paths:
        if not re.fullmatch(r"(/[A-Za-z0-9_-][A-Za-z0-9_.:-]*)+", path):
            raise KvbusError(f"{flag} {path!r} is not a plain path; write it like /reset_prefix_cache")
        if path in served:
            raise KvbusError(f"{flag} {path} is a route of the router already; leave it out")
    methods = "GET", "POST", "PUT", "DELETE"
    return [EngineRoute(method, path, "passed") for path in paths for method in methods]


def refuse_websocket(headers: Mapping[str, str]) -> None:
    """An agent that tries a WebSocket first turns to HTTP at once on this status, and retries on any other."""
    if "Sec-WebSocket-Key" in headers:  # `Upgrade` is gone by now, as it is for one hop only
        raise WrongProtocol("WebSockets are not passed on; send the request over plain HTTP")


def fill_context(
    context: RequestContext, kind: Kind, request: HeldRequest, headers: Mapping[str, str], bodies: BodyBudget
) -> None:
    """Give the context of a request to a route of this kind its body, and the `headers` that an engine may see."""
    context.kind = kind
    context.headers = headers
    context.raw_body = request.body
    context.hold_parsed = partial(bodies.hold_parsed, request)
    if kind == "stored":
        context.response_id = request.parameters["id"]
    elif kind == "passed":
        context.worker_name = unquote(request.headers.get(WORKER_HEADER, ""))


def models_response(cards: Mapping[str, Card], request: HeldRequest, name: str | None = None) -> Response:
    """The list of all the models and adapters, or the one with this name."""
    if "anthropic-version" in request.headers:
        # Anthropic's clients require these fields, and take the start of 1970 for an unknown date.
        required = {"type": "model", "created_at": "1970-01-01T00:00:00Z"}
        cards = {each: required | {"display_name": each} | card for each, card in cards.items()}
    if name is None:
        return json_response({"object": "list", "data": list(cards.values())})
    if card := cards.get(name):
        return json_response(card)
    raise NotFound(f"there is no model or adapter {name!r:.200}; GET /v1/models lists them")
