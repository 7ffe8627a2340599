"""Starts the core with its index and its own bridge, and stops them only once a front end has drained."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from kvbus.consumer.index import connect, follow_in_process
from kvbus.net.access import Access
from kvbus.net.reloading import reload_on_sighup
from kvbus.router.core import CoreSettings, RouterCore
from kvbus.router.embedded_bridge import EmbeddedBridge
from kvbus.router.server.app import App, ServerSettings

log = logging.getLogger("kvbus")

_KEPT_BUFFER = 4 << 20  # bytes

OpenPorts = Callable[[RouterCore, AsyncExitStack], Awaitable[Sequence[App]]]
"""Opens a front end's ports, leaves their closing on the stack, and returns the apps of those that speak HTTP."""


@dataclass(frozen=True, kw_only=True)
class RoutingConfig:
    """The checked settings that a router and a picker both have. Times are in seconds."""

    buses: Sequence[str]
    access: Access
    bridge: EmbeddedBridge | None
    core: CoreSettings
    server: ServerSettings
    client_routes: Sequence[str]  # more of the engines' paths, for clients
    unready: float  # between SIGTERM and the closing of the ports
    grace: float  # for requests to finish after that


async def run(
    config: RoutingConfig, open_ports: OpenPorts, reload_certificate: Callable[[], None] | None
) -> None:
    """Serve until SIGTERM or until cancelled, and then finish the requests in flight.

    A KvbusError means that it could not start.
    """
    async with AsyncExitStack() as stack:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        if config.bridge and config.bridge.link:
            index = follow_in_process(config.bridge.link, config.core.secret)
        else:
            index = connect(config.buses, secret=config.core.secret, access=config.access)
        await stack.enter_async_context(index)
        # Whatever is entered before the ports goes on while their last requests finish.
        background: list[asyncio.Task[object]] = [asyncio.create_task(terminated.wait())]
        stack.push_async_callback(_cancel, background)
        core = await stack.enter_async_context(RouterCore(index, config.core))
        # Waiting bodies leave room for new ones, or a flood would have other tenants refused at the door.
        core.dispatcher.selector.turns.most_bytes = config.server.bodies.most // 2
        credentials = config.server.credentials
        reloads = (
            reload_certificate,
            credentials.reload_token,
            credentials.keys and credentials.keys.reload,
            core.engines.reload_keys,
            config.bridge and config.bridge.reload,
        )
        reload_on_sighup([reload for reload in reloads if reload])
        apps = await open_ports(core, stack)
        if config.bridge:
            core.metrics.registry.register(config.bridge)
            background.append(asyncio.create_task(config.bridge.run()))
        # Once glibc has freed a buffer this large, it keeps smaller ones for reuse. Otherwise it would give the
        # pages of every long prompt back to the kernel, and fetching them again takes a third of such a request.
        bytes(_KEPT_BUFFER)
        gc.freeze()  # the modules live as long as the process, so each full collection can skip them

        ended, _ = await asyncio.wait(background, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        # A load balancer goes on sending connections until it has seen that the router is not ready.
        log.info("stopping: no longer ready, and closing the port in %g s", config.unready)
        core.stopping = True
        for app in apps:
            app.closing = True
        await asyncio.sleep(config.unready)


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
