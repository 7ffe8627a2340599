"""Puts the endpoint picker together, and runs it on an asyncio loop."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from kvbus.http.server.listener import Listener
from kvbus.router import lifecycle
from kvbus.router.api.operations import OperationRoutes
from kvbus.router.api.page import PageRoutes
from kvbus.router.core import RouterCore
from kvbus.router.picker.certificate import ServedCertificate
from kvbus.router.picker.health import HealthService
from kvbus.router.picker.picking import Picker
from kvbus.router.picker.port import CONNECTION_AGE, open_port
from kvbus.router.picker.processor import processor_handler
from kvbus.router.server import openapi
from kvbus.router.server.app import App

log = logging.getLogger("kvbus")

_MESSAGE_ROOM = 128 << 20  # bytes beyond --max-body, so that a buffered body that is too large gets its 413
_HEALTH_MESSAGE = 4096  # bytes
_QUIET = 0.5  # seconds with no new request, after which gateways are taken to have turned to other pickers
_SIDE_GRACE = 1.0  # seconds for a probe or a scrape to finish
_SIDE_PATIENCE = 60.0  # seconds for which a scraper may be silent


@dataclass(frozen=True, kw_only=True)
class PickerConfig:
    """All the checked settings of a picker."""

    routing: lifecycle.RoutingConfig
    host: str
    port: int
    health_port: int
    metrics_port: int
    tls: ServedCertificate | None
    fallbacks: int


async def run(config: PickerConfig) -> None:
    """Serve as `lifecycle.run` says."""
    await lifecycle.run(config.routing, partial(_listen, config), config.tls.reload if config.tls else None)


async def _listen(config: PickerConfig, core: RouterCore, stack: AsyncExitStack) -> list[App]:
    """The gateway's port opens last and closes first, so that probes and scrapes work while it drains."""
    host, settings = config.host, config.routing.server
    picker = Picker(
        core,
        client_routes=config.routing.client_routes,
        cors=settings.cors,
        fallbacks=config.fallbacks,
        bodies=settings.bodies,
        max_body=settings.max_body,
    )
    health = HealthService(core)
    stack.callback(picker.directory.close)

    # A cluster opens this port to its scraper, so it has no route that changes anything.
    routes = [route for route in OperationRoutes(core).routes if route.method == "GET"]
    routes += PageRoutes().routes
    app = App([*routes, openapi.route_for(routes)], settings, core)
    metrics = Listener(
        app, host, config.metrics_port, tls=None, patience=_SIDE_PATIENCE, flags="--host or --metrics-port"
    )
    stack.push_async_callback(metrics.close, _SIDE_GRACE)
    probes = await open_port(
        [health.handler],
        host,
        config.health_port,
        tls=None,
        largest_message=_HEALTH_MESSAGE,
        flags="--host or --health-port",
    )
    stack.push_async_callback(probes.stop, _SIDE_GRACE)
    gateways = await open_port(
        [processor_handler(picker), health.handler],
        host,
        config.port,
        tls=config.tls,
        largest_message=settings.max_body + _MESSAGE_ROOM,
        flags="--host or --port",
    )

    @stack.push_async_callback
    async def drain() -> None:
        core.stopping = health.is_closing = True
        # gRPC cancels the streams that arrive as it stops, so first let the gateways' connections grow old.
        deadline = time.monotonic() + 1.2 * CONNECTION_AGE - config.routing.unready
        while time.monotonic() < min(picker.last_asked_at + _QUIET, deadline):
            await asyncio.sleep(_QUIET / 10)
        log.info("the gateway's port is closed; its requests have %g s to finish", config.routing.grace)
        await gateways.stop(config.routing.grace)

    log.info(
        "listening for gateways on port %d (%s), for gRPC probes on port %d, and on %s for metrics",
        config.port,
        "TLS" if config.tls else "plaintext",
        config.health_port,
        metrics.url,
    )
    return [app]
