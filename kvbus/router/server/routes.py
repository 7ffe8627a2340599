"""What a front end needs in order to declare a route, read its body and answer it."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from kvbus.native import _native
from kvbus.router.core.errors import RouterError, UnreadableRequest
from kvbus.router.core.parsing import Shape, parse_json

LARGEST_BODY = 32 << 20  # a million token ids take at most 12 MB
TOKEN_HEADER = "X-Kvbus-Token"

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Route(NamedTuple):
    """One route. The handler's docstring is its summary in the OpenAPI document."""

    method: str
    path: str
    handler: Handler
    takes: Any = None  # the type of the request's JSON
    gives: Any = None  # the type of the response's JSON
    status: int = 200
    needs_token: bool = True


class BodyTooLarge(RouterError):
    """The body is over `LARGEST_BODY`."""


async def read_json(request: web.Request, shape: type[Shape]) -> Shape:
    body = await read_bytes(request)
    if not hasattr(shape, "token_ids"):
        return parse_json(body, shape)
    # Most of such a body is token ids. Native code cuts them out, so they never become Python integers.
    tokens, start, stop = _native.lift_json(body, "token_ids")
    value: Any = parse_json(body[:start] + body[stop:], shape)
    if stop and value.token_ids == []:
        value.token_ids = memoryview(tokens).cast("I")
    return value  # type: ignore[no-any-return]


async def read_bytes(request: web.Request) -> bytes:
    try:
        if request.content.is_eof():  # a small body has all arrived, and can be read without waiting
            if len(body := request.content.read_nowait()) <= LARGEST_BODY:
                return body
        elif (request.content_length or 0) <= LARGEST_BODY:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise UnreadableRequest("the body does not agree with its headers; check Content-Encoding") from None
    raise BodyTooLarge(f"the body is over the limit of {LARGEST_BODY >> 20} MiB; send a shorter prompt")


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


class Failure(msgspec.Struct):
    error: str


def error_response(path: str, status: int, message: str) -> web.Response:
    """OpenAI's clients expect the error as an object, and those of Dynamo's indexer expect a string."""
    if not path.startswith("/v1/"):
        return json_response(Failure(message), status)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return json_response({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)
