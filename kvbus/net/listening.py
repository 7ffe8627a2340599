"""Opens the port of an HTTP server."""

from aiohttp import web

from kvbus.base.errors import KvbusError


async def listen(runner: web.AppRunner, host: str, port: int, flags: str) -> str:
    """Start listening, and return the URL. `flags` names the options that choose the address, for errors."""
    site = web.TCPSite(runner, host, port, backlog=4096)
    try:
        await site.start()
    except (OSError, UnicodeError) as error:
        raise KvbusError(f"cannot listen on {host} port {port} ({error}); give another {flags}") from None
    return site.name
