"""Runs an aiohttp server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from kvbus.base.errors import KvbusError

_GRACE_SECONDS = 1.0  # for the requests that are under way when it stops


@asynccontextmanager
async def serving(app: web.Application, host: str, port: int, flags: str) -> AsyncIterator[str]:
    """Listen while the context is open, and give the URL. Port 0 is any free one.

    `flags` names the options that choose the address, for errors.
    """
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_GRACE_SECONDS, access_log=None)
    await runner.setup()
    try:
        site = web.TCPSite(runner, host, port, backlog=4096)
        try:
            await site.start()
        except (OSError, UnicodeError) as error:
            raise KvbusError(f"cannot listen on {host} port {port} ({error}); give another {flags}") from None
        yield site.name if port else f"http://{host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
