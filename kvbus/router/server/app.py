"""The web application. It checks the router's token, times each request, and gives errors their status."""

import hmac
import logging
from collections.abc import Sequence
from functools import cache
from time import perf_counter

from aiohttp import web

from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.router.core import errors
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.server import openapi
from kvbus.router.server.routes import (
    LARGEST_BODY,
    TOKEN_HEADER,
    BodyTooLarge,
    Handler,
    Route,
    error_response,
    json_response,
)

log = logging.getLogger("kvbus")

_STATUSES: dict[type, int] = {
    errors.UnreadableRequest: 400,
    errors.NotFound: 404,
    errors.Conflict: 409,
    BodyTooLarge: 413,
    errors.InvalidRequest: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.RouterError: 500,
}
_CLIENT_LEFT = 499  # for the metric only, as in nginx


def make_app(routes: Sequence[Route], metrics: RouterMetrics, token: bytes) -> web.Application:
    async def describe(request: web.Request) -> web.Response:
        """This document."""
        return json_response(openapi.document(routes))

    routes = [*routes, Route("GET", "/openapi.json", describe)]
    open_paths = {route.path for route in routes if not route.needs_token}
    series, bugs = cache(metrics.seconds.labels), Throttle()

    @web.middleware
    async def serve(request: web.Request, handler: Handler) -> web.StreamResponse:
        started = perf_counter()
        try:
            if token and request.path not in open_paths and not _has_token(request, token):
                message = f"send the router's token in the header {TOKEN_HEADER}"
                response: web.StreamResponse = error_response(request.path, 401, message)
            else:
                response = await handler(request)
        except errors.RouterError as error:
            response = error_response(request.path, status_of(error), str(error))
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            message = f"{error.reason}; /openapi.json lists the routes"
            response = error_response(request.path, error.status, message)
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except Exception as error:  # its text could quote the request, so it must not reach aiohttp's log
            if bugs.allows(place := type_and_place(error), perf_counter()):
                log.error("a request failed inside the router: %s; report this as a bug", place)
            response = error_response(request.path, 500, "the router failed; its log says where")
        except BaseException:
            observe(request, _CLIENT_LEFT, started)
            raise
        observe(request, response.status, started)
        return response

    def observe(request: web.Request, status: int, started: float) -> None:
        resource = request.match_info.route.resource
        series(resource.canonical if resource else "other", status).observe(perf_counter() - started)

    app = web.Application(middlewares=[serve], client_max_size=LARGEST_BODY)
    app.add_routes(web.route(route.method, route.path, route.handler) for route in routes)  # GET adds HEAD
    return app


def status_of(error: errors.RouterError) -> int:
    """The status of the error's class, or else of its nearest base class that has one."""
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def _has_token(request: web.Request, token: bytes) -> bool:
    return hmac.compare_digest(request.headers.get(TOKEN_HEADER, "").encode(errors="surrogateescape"), token)
