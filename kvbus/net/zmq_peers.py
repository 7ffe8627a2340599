"""Finds out whether the other end of a TCP endpoint is a ZMQ publisher, without becoming its peer.

A ZMQ socket would not do for this: a peer that meets a socket of the wrong type never connects again. So this
sends only the greeting of ZMQ's protocol, reads the type that the peer announces, and hangs up.
"""

import asyncio
from contextlib import closing, suppress
from urllib.parse import urlsplit

from kvbus.net.zmtp import GREETING, announces_publisher

_TIMEOUT = 1.0  # seconds; a socket that connects tries again every 0.1 to 0.2


async def publisher_listens_at(endpoint: str) -> bool:
    parts = urlsplit(endpoint)
    with suppress(OSError, ValueError):  # a timeout is an OSError
        async with asyncio.timeout(_TIMEOUT):
            return await _is_publisher(*await asyncio.open_connection(parts.hostname, parts.port))
    return False


async def publisher_connects_to(endpoint: str) -> bool:
    """Listen at the endpoint for a moment, to see whether a publisher is trying to connect to it."""
    found, parts = asyncio.Event(), urlsplit(endpoint)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if await _is_publisher(reader, writer):
            found.set()

    with suppress(OSError), closing(await asyncio.start_server(greet, parts.hostname, parts.port)):
        await asyncio.wait_for(found.wait(), _TIMEOUT / 2)
    return found.is_set()


async def _is_publisher(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    with closing(writer), suppress(OSError, EOFError):
        writer.write(GREETING)
        async with asyncio.timeout(_TIMEOUT):
            *_, length = await reader.readexactly(
                len(GREETING) + 2
            )  # its greeting, and the head of its READY
            ready = await reader.readexactly(length)
        return announces_publisher(ready)
    return False
