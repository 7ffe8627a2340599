"""Gives each error the status and the response that an HTTP client gets."""

import logging
import time

from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.router.core import errors
from kvbus.router.server.bodies import BodyTooLarge
from kvbus.router.server.credentials import Unauthorized
from kvbus.router.server.messages import Response
from kvbus.router.server.routes import error_response

log = logging.getLogger("kvbus")

CLIENT_LEFT = 499  # a status for the metric and the access log only, as in nginx


class WrongMethod(errors.RouterError):
    """The path has routes, but none for this method."""


_STATUSES: dict[type, int] = {
    errors.UnreadableRequest: 400,
    Unauthorized: 401,
    errors.NotFound: 404,
    WrongMethod: 405,
    errors.Conflict: 409,
    BodyTooLarge: 413,
    errors.InvalidRequest: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.RouterError: 500,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_bugs = Throttle()


def status_of(error: errors.RouterError) -> int:
    """The status of the error's class, or else of its nearest base class that has one."""
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def response_to(error: Exception, path: str, *, proxied: bool) -> Response:
    """The response to a request for `path` that raised this. Anything but a RouterError is logged as a bug."""
    if isinstance(error, errors.RouterError):
        status, message = status_of(error), str(error)
    else:  # its text could quote the request
        if _bugs.allows(place := type_and_place(error), time.monotonic()):
            log.error("a request failed inside the router: %s; report this as a bug", place)
        status, message = 500, "the router failed; its log says where"
    response = error_response(path, status, message, proxied=proxied)
    response.headers.update(_ERROR_HEADERS.get(status, {}))
    return response
