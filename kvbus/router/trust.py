"""How each https engine's certificate is checked."""

import ssl
from contextlib import suppress
from functools import cache
from typing import Any

from kvbus.bridge.daemon import Bridge


def tls_options(bridge: Bridge | None, url: str) -> dict[str, Any]:
    """For an aiohttp request. Only the router's own bridge knows an engine's `ca_file` and DNS name."""
    if bridge and url.startswith("https"):
        for instance in bridge.instances.values():
            if (config := instance.config).advertised_url == url:
                with suppress(OSError):  # the file has gone, which leaves the system's CAs
                    return {"ssl": _context(config.ca_file), "server_hostname": config.dns_name}
    return {}


@cache
def _context(ca_file: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()  # an `advertise_url` may have a public certificate
    if ca_file:
        context.load_verify_locations(ca_file)
    return context
