"""The web application: every route, behind the token, with refusals as JSON."""

import hmac
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from time import perf_counter

from aiohttp import web

from kvbus.router import wire
from kvbus.router.api import openapi
from kvbus.router.api.operations import OPEN_PATHS
from kvbus.router.metrics import Metrics
from kvbus.router.wire import TOKEN_HEADER, Refusal, Route

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_CLIENT_LEFT = 499


def make_app(routes: Sequence[Route], metrics: Metrics, token: bytes) -> web.Application:
    async def describe(request: web.Request) -> web.Response:
        """This document."""
        return wire.answer(openapi.document(routes))

    series = cache(metrics.seconds.labels)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        started = perf_counter()
        try:
            if token and request.path not in OPEN_PATHS:
                _check_token(request, token)
            response = await handler(request)
        except Refusal as refusal:
            response = wire.refuse(request.path, refusal.status, str(refusal))
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            response = wire.refuse(
                request.path, error.status, f"{error.reason}; /openapi.json lists the routes"
            )
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except BaseException as error:
            observe(request, 500 if isinstance(error, Exception) else _CLIENT_LEFT, started)
            raise
        observe(request, response.status, started)
        return response

    def observe(request: web.Request, status: int, started: float) -> None:
        resource = request.match_info.route.resource
        series(resource.canonical if resource else "other", status).observe(perf_counter() - started)

    routes = [*routes, Route("GET", "/openapi.json", describe)]
    app = web.Application(middlewares=[guard], client_max_size=wire.LARGEST_BODY)
    app.add_routes(web.route(route.method, route.path, route.handler) for route in routes)  # GET brings HEAD
    return app


def _check_token(request: web.Request, token: bytes) -> None:
    given = request.headers.get(TOKEN_HEADER, "").encode(errors="surrogateescape")
    if not hmac.compare_digest(given, token):
        raise Refusal(401, f"send the router's token in the header {TOKEN_HEADER}")
