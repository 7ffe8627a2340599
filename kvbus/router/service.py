"""Puts the router together, and runs it on an asyncio loop."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from kvbus.http.server.certificate import ServerCertificate
from kvbus.http.server.listener import Listener
from kvbus.router import lifecycle
from kvbus.router.api.operations import OperationRoutes
from kvbus.router.api.page import PageRoutes
from kvbus.router.api.queries import QueryRoutes
from kvbus.router.api.reservations import ReservationRoutes
from kvbus.router.core import RouterCore
from kvbus.router.frontend import engine_routes
from kvbus.router.proxy.routes import ProxyRoutes
from kvbus.router.server import openapi
from kvbus.router.server.app import App
from kvbus.router.server.routes import Route

log = logging.getLogger("kvbus")

_LONGEST_CLIENT_SILENCE = 60.0  # seconds, unless --timeout is shorter


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """All the checked settings of a router. Times are in seconds."""

    routing: lifecycle.RoutingConfig
    address: tuple[str, int]
    admin_address: tuple[str, int] | None  # where the operators' routes move to
    tls: ServerCertificate | None
    admin_routes: Sequence[str]  # more of the engines' paths, for operators
    timeout: float  # the longest silence from a worker


async def run(config: RouterConfig) -> None:
    """Serve as `lifecycle.run` says."""
    await lifecycle.run(config.routing, partial(_listen, config), config.tls.reload if config.tls else None)


async def _listen(config: RouterConfig, core: RouterCore, stack: AsyncExitStack) -> list[App]:
    server = config.routing.server
    listeners: list[Listener] = []
    stack.push_async_callback(_close, listeners, config.routing.grace)
    routes, apps = _routes(core, config), []
    ports = [(config.address, routes, "--host or --port")]
    if config.admin_address:
        ports = [
            (config.address, [r for r in routes if r.audience != "operators"], "--host or --port"),
            (
                config.admin_address,
                [r for r in routes if r.audience != "clients"],
                "--admin-host or --admin-port",
            ),
        ]
    patience = min(config.timeout, _LONGEST_CLIENT_SILENCE)
    for address, served, flags in ports:
        is_admin_port = address is config.admin_address
        apps.append(app := App(served, server, core, is_admin_port=is_admin_port))
        listeners.append(listener := Listener(app, *address, tls=config.tls, patience=patience, flags=flags))
        log.info("listening on %s%s", listener.url, " for operators" if is_admin_port else "")
    return apps


def _routes(core: RouterCore, config: RouterConfig) -> list[Route]:
    proxy = ProxyRoutes(core, config.routing.server.bodies, config.timeout)
    routes = [
        *QueryRoutes(core).routes,
        *ReservationRoutes(core).routes,
        *proxy.routes,
        *OperationRoutes(core).routes,
        *PageRoutes().routes,
    ]
    for flag, paths in (
        ("--client-route", config.routing.client_routes),
        ("--admin-route", config.admin_routes),
    ):
        listed = engine_routes.listed(flag, paths, ["/openapi.json", *(route.path for route in routes)])
        routes += proxy.listed(listed, for_clients=flag == "--client-route")
    return [*routes, openapi.route_for(routes)]


async def _close(listeners: Sequence[Listener], grace: float) -> None:
    await asyncio.gather(*(listener.close(grace) for listener in listeners))
