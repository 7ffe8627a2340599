"""Puts the router together, and runs it on an asyncio loop."""

import asyncio
import gc
import logging
import signal
import ssl
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from kvbus.consumer.index import open_index
from kvbus.net import addresses
from kvbus.net.access import Access
from kvbus.router.api.operations import OperationRoutes
from kvbus.router.api.queries import QueryRoutes
from kvbus.router.api.reservations import ReservationRoutes
from kvbus.router.core.router import CoreSettings, RouterCore
from kvbus.router.embedded_bridge import EmbeddedBridge
from kvbus.router.proxy.routes import ProxyRoutes
from kvbus.router.server import engine_routes, openapi
from kvbus.router.server.app import App, ServerSettings
from kvbus.router.server.listener import Listener
from kvbus.router.server.routes import Route

log = logging.getLogger("kvbus")

_LONGEST_CLIENT_SILENCE = 60.0  # seconds, unless --timeout is shorter


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """All the checked settings of a router. Times are in seconds."""

    buses: Sequence[str]
    access: Access
    bridge: EmbeddedBridge | None
    core: CoreSettings
    server: ServerSettings
    address: tuple[str, int]
    admin_address: tuple[str, int] | None  # where the operators' routes move to
    tls: ssl.SSLContext | None
    client_routes: Sequence[str]  # more of the engines' paths, for clients
    admin_routes: Sequence[str]  # and for operators
    timeout: float  # the longest silence from a worker
    unready: float  # between SIGTERM and the closing of the ports
    grace: float  # for requests to finish after that


async def run(config: RouterConfig) -> None:
    """Serve until SIGTERM or until cancelled, and then finish the requests in flight.

    A KvbusError means that it could not start.
    """
    async with AsyncExitStack() as stack:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        index, follower = open_index(config.buses, secret=config.core.secret, access=config.access)
        await stack.enter_async_context(index)
        # Whatever is entered before the ports goes on while their last requests finish.
        background: list[asyncio.Task[object]] = [asyncio.create_task(terminated.wait())]
        stack.push_async_callback(_cancel, background)
        if config.server.access_log:
            stack.callback(config.server.access_log.close)
        core = await stack.enter_async_context(RouterCore(index, follower, config.core))
        listeners: list[Listener] = []
        stack.push_async_callback(_close, listeners, config.grace)
        apps = _listen(core, config, listeners)
        if config.bridge:
            core.metrics.registry.register(config.bridge)
            background.append(asyncio.create_task(config.bridge.run()))
        gc.freeze()  # the modules live as long as the process, so each full collection can skip them

        ended, _ = await asyncio.wait(background, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        # A load balancer goes on sending connections until it has seen that the router is not ready.
        log.info("stopping: no longer ready, and closing the port in %g s", config.unready)
        core.stopping = True
        for app in apps:
            app.closing = True
        await asyncio.sleep(config.unready)


def _listen(core: RouterCore, config: RouterConfig, listeners: list[Listener]) -> list[App]:
    """Open the ports, adding each to `listeners` as soon as it needs closing."""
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
        apps.append(app := App(served, config.server, core.metrics))
        listeners.append(listener := Listener(app, *address, tls=config.tls, patience=patience, flags=flags))
        log.info(
            "listening on %s%s", listener.url, " for operators" if address is config.admin_address else ""
        )
    if warning := exposure([listener.url for listener in listeners], config.server.credentials.token):
        log.warning("%s", warning)
    return apps


def exposure(urls: Sequence[str], token: bytes) -> str | None:
    """A warning if the operators' routes are open to the network. `urls` are the main port's and any admin port's."""
    if token or addresses.is_loopback(urls[-1]):
        return None
    other_remedy = "" if len(urls) > 1 else ", or move those routes with --admin-port"
    return f"anyone who reaches {urls[-1]} can query caches and drain workers; set KVBUS_ROUTER_TOKEN{other_remedy}"


def _routes(core: RouterCore, config: RouterConfig) -> list[Route]:
    proxy = ProxyRoutes(core, config.timeout, checks_client_keys=config.core.checks_client_keys)
    routes = [
        *QueryRoutes(core).routes,
        *ReservationRoutes(core).routes,
        *proxy.routes,
        *OperationRoutes(core).routes,
    ]
    for flag, paths in (("--client-route", config.client_routes), ("--admin-route", config.admin_routes)):
        listed = engine_routes.listed(flag, paths, ["/openapi.json", *(route.path for route in routes)])
        routes += proxy.listed(listed, for_clients=paths is config.client_routes)
    return [*routes, openapi.route_for(routes)]


async def _close(listeners: Sequence[Listener], grace: float) -> None:
    await asyncio.gather(*(listener.close(grace) for listener in listeners))


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
