"""The OpenAPI document, from the routes and their msgspec types."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from kvbus.http.server.messages import Response, json_response
from kvbus.http.server.paths import without_patterns
from kvbus.router.frontend.headers import TOKEN_HEADER
from kvbus.router.frontend.refusals import Failure
from kvbus.router.server.routes import Call, Route


def route_for(routes: Sequence[Route]) -> Route:
    """The route that serves the document for these routes and for itself."""

    async def describe(call: Call) -> Response:
        """This document."""
        return json_response(_document([*routes, own]))

    own = Route("GET", "/openapi.json", describe)
    return own


def _document(routes: Sequence[Route]) -> dict[str, Any]:
    shapes = [Failure, *(shape for route in routes for shape in (route.takes, route.gives) if shape)]
    schemas, components = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")

    def content(shape: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[shapes.index(shape)]}}} if shape else {}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        failure = {} if route.proxied else content(Failure)
        responses = {"default": {"description": "A refusal, with its cause and remedy.", **failure}}
        if route.status < 400:
            responses[str(route.status)] = {"description": "The answer.", **content(route.gives)}
        operation: dict[str, Any] = {"summary": route.handler.__doc__, "responses": responses}
        if route.takes:
            operation["requestBody"] = {"required": True, **content(route.takes)}
        path = without_patterns(route.path)
        if names := re.findall(r"\{(\w+)\}", path):
            in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name, **in_path} for name in names]
        if route.audience == "anyone" or not route.needs_token:
            operation["security"] = []
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbus router", "version": version("kvbus")},
        "paths": paths,
        "security": [{}, {"token": []}, {"key": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "token": {"type": "apiKey", "in": "header", "name": TOKEN_HEADER},
                "key": {"type": "http", "scheme": "bearer", "description": "A client's key, or the token."},
            },
        },
    }
