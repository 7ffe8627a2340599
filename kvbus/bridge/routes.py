"""The bridge's HTTP routes: /health, /ready and /metrics."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from kvbus.net.listening import serving

log = logging.getLogger("kvbus")


@asynccontextmanager
async def serve_routes(
    host: str, port: int, collector: Collector, status: Callable[[], str]
) -> AsyncIterator[None]:
    """Serve the routes while the context is open. /ready answers 200 when `status` returns "ok"."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(_: web.Request) -> web.Response:
        word = status()
        return web.json_response({"status": word}, status=200 if word == "ok" else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", metrics)])
    async with serving(app, host, port, "--metrics") as url:
        log.info("serving /metrics, /health and /ready on %s", url)
        yield
