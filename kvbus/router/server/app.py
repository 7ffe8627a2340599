"""What happens to every request around its handler: finding its route, checking it, and giving errors a status."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from time import perf_counter

from kvbus.router.core import errors
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.server.access_log import AccessLog
from kvbus.router.server.bodies import BodyBudget
from kvbus.router.server.cors import Cors
from kvbus.router.server.credentials import Credentials
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.refusals import CLIENT_LEFT, WrongMethod, response_to
from kvbus.router.server.routes import PathTable, Route, without_patterns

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
        self._settings, self._series = settings, cache(metrics.seconds.labels)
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

    def admit(self, request: Request) -> Call:
        """Judge a request by its headers, so that a refused one does not get its body into memory."""
        settings, headers = self._settings, request.headers
        methods, request.parameters = self._paths.find(request.path)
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
                raise WrongMethod(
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
            seconds, status = perf_counter() - request.started, request.status or CLIENT_LEFT
            name = without_patterns(route.path) if route else "other"
            self._series(name, status).observe(seconds)
            if self._settings.access_log and route and route.proxied:
                self._settings.access_log.add(request, name, status, seconds)

    async def _answer(self, call: Call) -> Response | None:
        request, route = call.request, call.route
        proxied = bool(route and route.proxied)
        if call.refusal:
            response = response_to(call.refusal, request.path, proxied=proxied)
        else:
            assert route
            try:
                if "Content-Encoding" in request.headers and request.body:
                    await self.bodies.decompress(request, call.body_limit)
                return await route.handler(request)
            except Exception as error:
                response = response_to(error, request.path, proxied=proxied)
        if request.status:  # it is too late for another response
            request.cut_off()
            return None
        return response


async def _preflight(request: Request) -> Response:
    """A browser sends this with no key. All that it needs is in the headers that `admit` has added."""
    return Response(200)
