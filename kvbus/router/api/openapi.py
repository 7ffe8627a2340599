"""The OpenAPI document, from the routes and their msgspec types."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from kvbus.router.api.operations import OPEN_PATHS
from kvbus.router.shapes import Failure
from kvbus.router.wire import TOKEN_HEADER, Route


def document(routes: Sequence[Route]) -> dict[str, Any]:
    shapes = [Failure, *(shape for route in routes for shape in (route.takes, route.gives) if shape)]
    schemas, components = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")

    def content(shape: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[shapes.index(shape)]}}} if shape else {}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        failure = {} if route.path.startswith("/v1/") else content(Failure)
        responses = {"default": {"description": "A refusal, with its cause and remedy.", **failure}}
        if route.status < 400:
            responses[str(route.status)] = {"description": "The answer.", **content(route.gives)}
        operation: dict[str, Any] = {"summary": route.handler.__doc__, "responses": responses}
        if route.takes:
            operation["requestBody"] = {"required": True, **content(route.takes)}
        path = re.sub(r":[^}]*", "", route.path)  # a parameter's pattern
        if names := re.findall(r"\{(\w+)\}", path):
            in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name, **in_path} for name in names]
        if route.path in OPEN_PATHS:
            operation["security"] = []
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbus router", "version": version("kvbus")},
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "apiKey", "in": "header", "name": TOKEN_HEADER}},
        },
    }
