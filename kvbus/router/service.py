"""Puts the router together, and runs it on an asyncio loop."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvbus.consumer.index import open_index
from kvbus.net import addresses
from kvbus.net.access import Access
from kvbus.net.listening import listen
from kvbus.router.api.operations import OperationRoutes
from kvbus.router.api.queries import QueryRoutes
from kvbus.router.api.reservations import ReservationRoutes
from kvbus.router.core.own_bridge import NoBridge
from kvbus.router.core.router import CoreSettings, RouterCore
from kvbus.router.core.tokenizing import TokenizerSettings
from kvbus.router.embedded_bridge import EmbeddedBridge
from kvbus.router.proxy import relay
from kvbus.router.proxy.routes import ProxyRoutes
from kvbus.router.server.app import make_app
from kvbus.selection import Selector

log = logging.getLogger("kvbus")


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    buses: Sequence[str]
    access: Access
    secret: bytes  # of the canonical hash
    bridge: EmbeddedBridge | None
    host: str
    port: int
    token: bytes  # that clients must send, unless it is empty
    selector: Selector
    tokenizer: TokenizerSettings
    timeout: float  # the longest silence from a worker, in seconds
    grace: float  # seconds for requests to finish when the router stops


async def run(config: RouterConfig) -> None:
    """Serve until cancelled, and then finish the requests in flight. A KvbusError means it could not start."""
    async with AsyncExitStack() as stack:
        background: list[asyncio.Task[None]] = []
        index, follower = open_index(config.buses, secret=config.secret, access=config.access)
        await stack.enter_async_context(index)
        relay_session = await stack.enter_async_context(relay.open_session())
        stack.push_async_callback(_cancel, background)

        bridge = config.bridge or NoBridge()
        settings = CoreSettings(
            selector=config.selector, tokenizer=config.tokenizer, bridge=bridge, secret=config.secret
        )
        core = await stack.enter_async_context(RouterCore(index, follower, settings))
        routes = [
            *QueryRoutes(core).routes,
            *ReservationRoutes(core).routes,
            *ProxyRoutes(core, relay.Relay(relay_session, bridge.tls_options, config.timeout)).routes,
            *OperationRoutes(core).routes,
        ]
        logging.getLogger("aiohttp.server").addFilter(_is_worth_logging)
        runner = web.AppRunner(
            make_app(routes, core.metrics, config.token),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.grace / 2,  # aiohttp waits this long twice
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await _listen(runner, config)

        if config.bridge:
            background.append(asyncio.create_task(config.bridge.run()))
        # The shield keeps the bridge going while the last requests finish.
        await (asyncio.shield(background[0]) if background else asyncio.Future())


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """aiohttp answers broken HTTP with a 400, but would also log a traceback that quotes the request."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


async def _listen(runner: web.AppRunner, config: RouterConfig) -> None:
    url = await listen(runner, config.host, config.port, "--host or --port")
    log.info("listening on %s", url)
    if not config.token and not addresses.is_loopback(url):
        log.warning("anyone who reaches this port can query caches and drain workers; set KVBUS_ROUTER_TOKEN")


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
