"""What happens to every request around its handler: finding its route, checking it, and giving errors a status."""

import socket
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from time import perf_counter
from typing import Any

from kvbus.http.errors import NotFound, RequestError, WrongMethod
from kvbus.http.server.body_budget import BodyBudget
from kvbus.http.server.connection import Answer
from kvbus.http.server.messages import Request, Response
from kvbus.http.server.paths import PathTable, without_patterns
from kvbus.router.context import RequestContext
from kvbus.router.core import RouterCore
from kvbus.router.frontend.engine_routes import refuse_websocket
from kvbus.router.frontend.headers import ID_HEADER, give_id
from kvbus.router.frontend.refusals import CLIENT_LEFT, response_to
from kvbus.router.server.callers import check_browsers_host, check_operator
from kvbus.router.server.cors import Cors
from kvbus.router.server.credentials import Credentials
from kvbus.router.server.routes import Call, Route

_LARGEST_OWN_BODY = 32 << 20  # on the router's own routes; a million token ids take at most 12 MB


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What the router's ports have in common."""

    credentials: Credentials
    cors: Cors
    max_body: int  # bytes
    bodies: BodyBudget


class App:
    """The routes of one port, as a `kvbus.http` application."""

    def __init__(
        self,
        routes: Sequence[Route],
        settings: ServerSettings,
        core: RouterCore,
        *,
        is_admin_port: bool = False,
    ) -> None:
        self.bodies = settings.bodies
        self.closing = False
        self._settings = settings
        self._core = core
        self._is_admin_port = is_admin_port
        self._own_name = socket.gethostname()
        by_path: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = by_path.setdefault(route.path, {})
            methods.setdefault(route.method, route)
            if route.method == "GET" and not route.proxied:
                methods["HEAD"] = route
        for path, methods in by_path.items():
            if any(route.audience == "clients" for route in methods.values()):
                methods["OPTIONS"] = Route("OPTIONS", path, _preflight, audience="anyone")
        self._paths = PathTable(by_path)
        self._plain_handlers = {route.handler for route in routes if not iscoroutinefunction(route.handler)}

    def admit(self, request: Request) -> Answer:
        """Judge a request by its headers, so that a refused one does not get its body into memory."""
        settings, headers = self._settings, request.headers
        methods, request.parameters = self._paths.find(request.path)
        route = methods.get(request.method)
        context = self._context_for(request, route) if route and route.proxied else None
        try:
            if "Origin" in headers and "OPTIONS" in methods:
                request.added_headers |= settings.cors.headers(headers)
            tenant = settings.credentials.check(route, headers)
            if context and tenant and (keys := settings.credentials.keys):
                context.tenant = tenant
                context.allowance = keys.allowance_of(tenant)
            refuse_websocket(headers)
            if not methods:
                raise NotFound("this port has no such route; the operator's /openapi.json lists them")
            if not route:
                raise WrongMethod(sorted(methods))
            if not (settings.credentials.token or tenant):
                self._check_caller(request, route)
            request.body_limit = (
                settings.max_body if route.proxied else min(settings.max_body, _LARGEST_OWN_BODY)
            )
            self.bodies.check(0, int(headers.get("Content-Length", 0)), request.body_limit)
        except RequestError as error:
            request.refusal = error
        return partial(self._serve, route, Call(request, context))

    def _check_caller(self, request: Request, route: Route) -> None:
        headers = request.headers
        if route.audience == "operators" and route.is_private:
            check_operator(request.peer, headers, is_admin_port=self._is_admin_port, own_name=self._own_name)
        elif route.audience == "clients" and route.method in ("GET", "HEAD") and "Origin" not in headers:
            check_browsers_host(request.peer, headers, self._settings.cors.lists_host, self._own_name)

    def _context_for(self, request: Request, route: Route) -> RequestContext:
        request_id = ""
        if self._core.settings.access_log:
            request.added_headers[ID_HEADER] = request_id = give_id(request.headers)
        return RequestContext(
            method=request.method, route=without_patterns(route.path), id=request_id, started=request.started
        )

    def _serve(self, route: Route | None, call: Call) -> Coroutine[Any, Any, None] | None:
        request = call.request
        request.keep_alive &= not self.closing
        if (
            not route
            or route.handler not in self._plain_handlers
            or request.refusal
            or "Content-Encoding" in request.headers
        ):
            return self._serve_in_task(route, call)
        try:
            response = route.handler(call)
        except Exception as error:
            response = response_to(error, request.path, proxied=False)
        assert isinstance(response, Response)
        request.respond(response)
        self._record(route, call)
        return None

    async def _serve_in_task(self, route: Route | None, call: Call) -> None:
        request = call.request
        try:
            if (response := await self._answer(route, call)) and not request.transport.is_closing():
                request.respond(response)
        finally:
            self._record(route, call)

    def _record(self, route: Route | None, call: Call) -> None:
        request = call.request
        status = request.status or CLIENT_LEFT
        if call.context:
            self._core.director.finish(call.context, status)
        else:
            name = without_patterns(route.path) if route else "other"
            self._core.metrics.request_seconds(name, status).observe(perf_counter() - request.started)

    async def _answer(self, route: Route | None, call: Call) -> Response | None:
        request = call.request
        proxied = call.context is not None
        if request.refusal:
            response = response_to(request.refusal, request.path, proxied=proxied)
        else:
            assert route
            try:
                if "Content-Encoding" in request.headers and request.body:
                    await self.bodies.decompress(request, request.body_limit)
                answer = route.handler(call)
                return answer if isinstance(answer, Response) else await answer
            except Exception as error:
                response = response_to(error, request.path, proxied=proxied)
        if request.status:  # it is too late for another response
            request.cut_off()
            return None
        return response


async def _preflight(call: Call) -> Response:
    """A browser sends this with no key. All that it needs is in the headers that `admit` has added."""
    return Response(200)
