"""Runs several simulated engines, beside other code on an event loop or as a whole process.

servers = [EngineServer("vllm", SimulatedModel(adapters=["sql"])) for _ in range(4)]
async with running_fleet(servers):
    urls = [server.url for server in servers]
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import uvloop

from kvbus.sim.server import EngineServer


@asynccontextmanager
async def running_fleet(servers: Sequence[EngineServer]) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server.running())
        yield


def serve_until_signalled(servers: Sequence[EngineServer]) -> None:
    """Be the main function of a process that runs these servers until it gets SIGINT or SIGTERM."""

    async def serve() -> None:
        is_signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, is_signalled.set)
        async with running_fleet(servers):
            await is_signalled.wait()

    uvloop.run(serve())
