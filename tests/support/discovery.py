"""Runs a plugin's engine discovery as a bridge does, over real HTTP."""

import asyncio

from kvbus.plugin.registry import installed
from kvbus.upstream.client import EngineClient
from kvbus.upstream.engine_http import EngineHttp, open_http_client
from support.engines import CannedServer


def discover_at(engine, url, **options):
    plugin = installed().engine(engine)

    async def ask():
        with open_http_client() as client:
            return await plugin.discover(EngineHttp(EngineClient(client), url), plugin.options(**options))

    return asyncio.run(ask())


def discover_from(engine, routes, **options):
    """Before a server that has only these answers."""
    with CannedServer(routes) as server:
        return discover_at(engine, server.url, **options)
