"""What happens to every request around its handler: finding its route, checking it, and giving errors a status."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from time import perf_counter

from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.router.core import errors
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.server.access_log import AccessLog
from kvbus.router.server.bodies import BodyBudget, BodyTooLarge
from kvbus.router.server.cors import Cors
from kvbus.router.server.credentials import Credentials, Unauthorized
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.routes import Route, error_response, without_patterns

log = logging.getLogger("kvbus")


class _WrongMethod(errors.RouterError):
    """The path has routes, but none for this method."""


_STATUSES: dict[type, int] = {
    errors.UnreadableRequest: 400,
    Unauthorized: 401,
    errors.NotFound: 404,
    _WrongMethod: 405,
    errors.Conflict: 409,
    BodyTooLarge: 413,
    errors.InvalidRequest: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.RouterError: 500,
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CLIENT_LEFT = 499  # for the metric and the access log only, as in nginx
_LARGEST_OWN_BODY = 32 << 20  # on the router's own routes; a million token ids take at most 12 MB


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What the router's ports have in common."""

    credentials: Credentials
    cors: Cors
    max_body: int  # bytes
    bodies: BodyBudget
    access_log: AccessLog | None = None


@dataclass(slots=True)
class Call:
    """A request with what its headers have decided."""

    request: Request
    route: Route | None = None
    body_limit: int = 0
    refusal: errors.RouterError | None = None


class App:
    """The routes of one port.

    Attributes:
        closing: Whether the router is about to stop, so that clients should not reuse their connections.
    """

    def __init__(self, routes: Sequence[Route], settings: ServerSettings, metrics: RouterMetrics) -> None:
        self.bodies, self.closing = settings.bodies, False
        self._settings, self._series, self._bugs = settings, cache(metrics.seconds.labels), Throttle()
        self._by_path: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = self._by_path.setdefault(route.path, {})
            methods.setdefault(route.method, route)
            if route.method == "GET" and not route.proxied:
                methods["HEAD"] = route
        for path, methods in self._by_path.items():
            if any(route.audience == "clients" for route in methods.values()):
                methods["OPTIONS"] = Route("OPTIONS", path, _preflight, audience="anyone")
        self._patterns = {
            _pattern(path): self._by_path.pop(path) for path in list(self._by_path) if "{" in path
        }

    def admit(self, request: Request) -> Call:
        """Judge a request by its headers, so that a refused one does not get its body into memory."""
        settings, headers, methods = self._settings, request.headers, self._routes_for(request)
        call = Call(request, route := methods.get(request.method))
        if "Origin" in headers and "OPTIONS" in methods:
            request.added_headers = settings.cors.headers(headers)
        if settings.access_log and route and route.proxied:
            settings.access_log.begin(request)
        try:
            settings.credentials.check(route, headers)
            if not methods:
                raise errors.NotFound("this port has no such route; the operator's /openapi.json lists them")
            if not route:
                request.added_headers["Allow"] = ",".join(sorted(methods))
                raise _WrongMethod(
                    "this path does not take that method; see the Allow header, or /openapi.json"
                )
            if ",".join(headers.getall("Transfer-Encoding", ["chunked"])).lower() != "chunked":
                raise errors.UnreadableRequest(
                    "the only Transfer-Encoding that the router reads is chunked; compress with Content-Encoding"
                )
            call.body_limit = (
                settings.max_body if route.proxied else min(settings.max_body, _LARGEST_OWN_BODY)
            )
            self.bodies.check(0, int(headers.get("Content-Length", 0)), call.body_limit)
        except errors.RouterError as error:
            call.refusal = error
        return call

    async def serve(self, call: Call) -> None:
        """Answer an admitted request. It is cancelled if the client leaves."""
        request, route = call.request, call.route
        request.keep_alive &= not self.closing
        try:
            if (response := await self._answer(call)) and not request.transport.is_closing():
                request.respond(response)
        finally:
            seconds, status = perf_counter() - request.started, request.status or _CLIENT_LEFT
            name = without_patterns(route.path) if route else "other"
            self._series(name, status).observe(seconds)
            if self._settings.access_log and route and route.proxied:
                self._settings.access_log.add(request, name, status, seconds)

    async def _answer(self, call: Call) -> Response | None:
        request, route, refusal = call.request, call.route, call.refusal
        try:
            if route and not refusal:
                if "Content-Encoding" in request.headers and request.body:
                    await self.bodies.decompress(request, call.body_limit)
                return await route.handler(request)
            assert refusal
            status, message = status_of(refusal), str(refusal)
        except errors.RouterError as error:
            status, message = status_of(error), str(error)
        except Exception as error:  # its text could quote the request
            if self._bugs.allows(place := type_and_place(error), perf_counter()):
                log.error("a request failed inside the router: %s; report this as a bug", place)
            status, message = 500, "the router failed; its log says where"
        if request.status:  # it is too late for another response
            request.cut_off()
            return None
        response = error_response(request.path, status, message, proxied=bool(route and route.proxied))
        response.headers.update(_ERROR_HEADERS.get(status, {}))
        return response

    def _routes_for(self, request: Request) -> dict[str, Route]:
        if methods := self._by_path.get(request.path):
            return methods
        for pattern, methods in self._patterns.items():
            if found := pattern.fullmatch(request.path):
                request.parameters = found.groupdict()
                return methods
        return {}


def status_of(error: errors.RouterError) -> int:
    """The status of the error's class, or else of its nearest base class that has one."""
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


async def _preflight(request: Request) -> Response:
    """A browser sends this with no key. All that it needs is in the headers that `admit` has added."""
    return Response(200)


def _pattern(path: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{(\w+)(?::([^}]+))?\}", lambda p: f"(?P<{p[1]}>{p[2] or '[^/]+'})", path))
