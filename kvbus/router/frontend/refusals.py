"""Gives each error the response that an HTTP client gets."""

import logging
import time

import msgspec

from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.http.errors import RequestError, WrongMethod
from kvbus.http.server.messages import Response, json_response

log = logging.getLogger("kvbus")

CLIENT_LEFT = 499  # a status for the metric and the access log only, as in nginx

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": "gzip, deflate, zstd"},
    429: {"Retry-After": "1"},
}
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_bugs = Throttle()


def response_to(error: Exception, path: str, *, proxied: bool) -> Response:
    """The response to a request for `path` that raised this. Anything but a RequestError is logged as a bug."""
    if isinstance(error, RequestError):
        status, message = error.status, str(error)
    else:  # its text could quote the request
        if _bugs.allows(place := type_and_place(error), time.monotonic()):
            log.error("a request failed inside the router: %s; report this as a bug", place)
        status, message = 500, "the router failed; its log says where"
    response = error_response(path, status, message, proxied=proxied)
    response.headers.update(_ERROR_HEADERS.get(status, {}))
    if isinstance(error, WrongMethod):
        response.headers["Allow"] = ",".join(error.allowed)
    return response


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
