"""JSON in and out, and refusals. Every request body is read here."""

from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web

from kvbus.native._native import lift_json

LARGEST_BODY = 32 << 20  # a million token ids take at most 12 MB
TOKEN_HEADER = "X-Kvbus-Token"

Shape = TypeVar("Shape")


class Route(NamedTuple):
    """The handler's docstring is its summary in the OpenAPI document."""

    method: str
    path: str
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    takes: Any = None
    gives: Any = None
    status: int = 200


class Refusal(Exception):
    """An answer of the router's own, with a cause and a remedy. It never quotes a token or a salt."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def read(request: web.Request, shape: type[Shape]) -> Shape:
    body = await read_bytes(request)
    if not hasattr(shape, "token_ids"):
        return parse(body, shape)
    # Most of the body is tokens. If they are plainly so, the decoder need not see them.
    tokens, start, stop = lift_json(body, "token_ids")
    value: Any = parse(body[:start] + body[stop:], shape)
    if stop and value.token_ids == []:
        value.token_ids = memoryview(tokens).cast("I")
    return value  # type: ignore[no-any-return]


async def read_bytes(request: web.Request) -> bytes:
    try:
        if request.content.is_eof():  # it has all come, as a small body has
            if len(body := request.content.read_nowait()) <= LARGEST_BODY:
                return body
        elif (request.content_length or 0) <= LARGEST_BODY:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise Refusal(400, "the body does not agree with its headers; check Content-Encoding") from None
    raise Refusal(413, f"the body is over the limit of {LARGEST_BODY >> 20} MiB; send a shorter prompt")


def parse(body: bytes, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(body.removeprefix(BOM_UTF8), type=shape)
    except msgspec.ValidationError as error:
        raise Refusal(422, f"{error!s:.300}; see /openapi.json") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON in UTF-8 ({error!s:.100})") from None


def answer(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def refuse(path: str, status: int, message: str) -> web.Response:
    """OpenAI's clients expect an object, and Dynamo's a string."""
    if not path.startswith("/v1/"):
        return answer({"error": message}, status)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return answer({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)
