"""What a front end needs in order to declare a route and read its body."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from kvbus.http.server.messages import Request, Response
from kvbus.native import _native
from kvbus.router.context import RequestContext
from kvbus.upstream.parsing import Shape, parse_json


class Call(NamedTuple):
    """A request that has been let in. One to an engine's route has had a `context` since its headers came."""

    request: Request
    context: RequestContext | None


Handler = Callable[[Call], Response | Awaitable[Response | None]]
"""A plain function needs no task, which is much of a short request's cost. A coroutine that has streamed its
response returns None."""


class Route(NamedTuple):
    """One route. The handler's docstring is its summary in the OpenAPI document."""

    method: str
    path: str  # a parameter is {name}, or {name:pattern}
    handler: Handler
    takes: Any = None  # the type of the request's JSON
    gives: Any = None  # the type of the response's JSON
    status: int = 200
    audience: Literal["anyone", "clients", "operators"] = "operators"
    is_private: bool = True  # if not, an operators' route is open to all while no token is set
    needs_token: bool = True  # a browser cannot send one for a page, so the page itself has to ask for it
    proxied: bool = False  # whether it stands for an engine's route


def read_json(call: Call, shape: type[Shape]) -> Shape:
    body = call.request.body
    if not hasattr(shape, "token_ids"):
        return parse_json(body, shape)
    # Most of such a body is token ids. Native code cuts them out, so they never become Python integers.
    tokens, start, stop = _native.lift_json(body, "token_ids")
    value: Any = parse_json(body[:start] + body[stop:], shape)
    if stop and value.token_ids == []:
        value.token_ids = memoryview(tokens).cast("I")
    return value  # type: ignore[no-any-return]
