"""What a front end needs in order to declare a route, read its body and answer it."""

import re
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from multidict import CIMultiDict

from kvbus.native import _native
from kvbus.router.core.parsing import Shape, parse_json
from kvbus.router.server.messages import Request, Response

TOKEN_HEADER = "X-Kvbus-Token"

_Entry = TypeVar("_Entry")

Handler = Callable[[Request], Awaitable[Response | None]]
"""It returns None if it has streamed its response."""

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Route(NamedTuple):
    """One route. The handler's docstring is its summary in the OpenAPI document."""

    method: str
    path: str  # a parameter is {name}, or {name:pattern}
    handler: Handler
    takes: Any = None  # the type of the request's JSON
    gives: Any = None  # the type of the response's JSON
    status: int = 200
    audience: Literal["anyone", "clients", "operators"] = "operators"
    proxied: bool = False  # whether it stands for an engine's route


class PathTable(Generic[_Entry]):
    """Finds a request's path among paths that are written as in `Route`, each with an entry for each method."""

    def __init__(self, by_path: Mapping[str, Mapping[str, _Entry]]) -> None:
        self._plain = {path: methods for path, methods in by_path.items() if "{" not in path}
        self._patterns = {_pattern(path): methods for path, methods in by_path.items() if "{" in path}

    def find(self, path: str) -> tuple[Mapping[str, _Entry], dict[str, str]]:
        """The path's entries by method, and the values of its parameters. Both are empty for an unknown path."""
        if methods := self._plain.get(path):
            return methods, {}
        for pattern, methods in self._patterns.items():
            if found := pattern.fullmatch(path):
                return methods, found.groupdict()
        return {}, {}


def _pattern(path: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{(\w+)(?::([^}]+))?\}", lambda p: f"(?P<{p[1]}>{p[2] or '[^/]+'})", path))


@cache
def without_patterns(path: str) -> str:
    """A route's path as metrics and documents show it, with only the names of its parameters."""
    return re.sub(r":[^}]*\}", "}", path)


def read_json(request: Request, shape: type[Shape]) -> Shape:
    body = request.body
    if not hasattr(shape, "token_ids"):
        return parse_json(body, shape)
    # Most of such a body is token ids. Native code cuts them out, so they never become Python integers.
    tokens, start, stop = _native.lift_json(body, "token_ids")
    value: Any = parse_json(body[:start] + body[stop:], shape)
    if stop and value.token_ids == []:
        value.token_ids = memoryview(tokens).cast("I")
    return value  # type: ignore[no-any-return]


def json_response(value: Any, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(value), CIMultiDict({"Content-Type": "application/json"}))


class Failure(msgspec.Struct):
    error: str


def error_response(path: str, status: int, message: str, *, proxied: bool) -> Response:
    """An error in the shape that this path's clients expect: Anthropic's, OpenAI's or Dynamo's."""
    if not (proxied or path.startswith("/v1/")):
        return json_response(Failure(message), status)
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
        return json_response({"type": "error", "error": {"type": kind, "message": message}}, status)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return json_response({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)
