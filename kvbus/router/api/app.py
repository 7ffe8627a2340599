"""The web application: every route, behind the token, with refusals as JSON."""

import hmac
from collections.abc import Awaitable, Callable, Sequence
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

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        started, status = perf_counter(), _CLIENT_LEFT
        try:
            response = await guarded(request, handler)
            status = response.status
            return response
        except Exception:
            status = 500
            raise
        finally:
            resource = request.match_info.route.resource
            route = resource.canonical if resource else "other"
            metrics.seconds.labels(route, status).observe(perf_counter() - started)

    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if token and request.path not in OPEN_PATHS:
                given = request.headers.get(TOKEN_HEADER, "").encode(errors="surrogateescape")
                if not hmac.compare_digest(given, token):
                    raise Refusal(401, f"send the router's token in the header {TOKEN_HEADER}")
            return await handler(request)
        except Refusal as refusal:
            return wire.refuse(request.path, refusal.status, str(refusal))
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            return wire.refuse(request.path, error.status, f"{error.reason}; /openapi.json lists the routes")

    routes = [*routes, Route("GET", "/openapi.json", describe)]
    app = web.Application(middlewares=[guard], client_max_size=wire.LARGEST_BODY)
    for route in routes:
        app.router.add_route(route.method, route.path, route.handler)
    return app
