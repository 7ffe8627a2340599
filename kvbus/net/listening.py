"""Runs an aiohttp server, and finds ports to listen on."""

import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from random import randrange

from aiohttp import web

from kvbus.base.errors import KvbusError

_GRACE_SECONDS = 1.0  # for the requests that are under way when it stops
# Below the range that outgoing connections take, so that a port stays free until it is bound.
_QUIET_PORTS = 20_000, 32_000
_MOST_TRIES = 100


def free_ports(count: int) -> int:
    """The first of `count` free ports in a row, on loopback."""
    for _ in range(_MOST_TRIES):
        first = randrange(*_QUIET_PORTS)
        with ExitStack() as stack, suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise KvbusError("no port is free on 127.0.0.1; check that the loopback interface is up")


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
