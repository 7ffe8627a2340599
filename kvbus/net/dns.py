"""Looks up all the addresses of a DNS name, as for a Kubernetes headless service."""

import asyncio
import ipaddress
import socket
from urllib.parse import urlsplit

INTERVAL = 2.0  # seconds between lookups of a name


def host_of(address: str) -> str:
    return urlsplit(address).hostname or ""


def is_name(host: str) -> bool:
    """Whether the host is a DNS name, and not an IP address."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host)
    return False


def with_host(address: str, ip: str) -> str:
    parts = urlsplit(address)
    login, at, _ = parts.netloc.rpartition("@")
    host = f"[{ip}]" if ":" in ip else ip
    return parts._replace(
        netloc=f"{login}{at}{host}:{parts.port}" if parts.port else f"{login}{at}{host}"
    ).geturl()


async def resolve(host: str) -> list[str] | None:
    """As `in_order_of_preference`, but sorted, so that two answers can be compared."""
    ips = await in_order_of_preference(host)
    return ips and sorted(ips)


async def in_order_of_preference(host: str) -> list[str] | None:
    """The name's addresses, or None if DNS cannot say just now.

    A host with both kinds of address is still one host, so IPv6 counts only where there is no IPv4.
    """
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        return [] if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    except OSError:  # no descriptor is free
        return None
    except UnicodeError:
        return []
    ips = list(dict.fromkeys(str(address[0]) for *_, address in found))
    return [ip for ip in ips if ":" not in ip] or ips
