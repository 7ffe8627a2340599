"""Judges a request that has shown no token or key by where it comes from. No I/O."""

import re
from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from multidict import CIMultiDict

from kvbus.http.errors import Forbidden

_FORWARDING_HEADER = re.compile("forwarded|via|x-forwarded-|x-real-ip|x-envoy-", re.IGNORECASE)  # its start
_REMEMBERED = 64  # addresses and names; parsing them takes longer than answering a short query
_REMEDY = (
    "set KVBUS_ROUTER_TOKEN and send that token, which clients then need too unless they have --api-keys"
)


def check_operator(peer: str, headers: CIMultiDict[str], *, is_admin_port: bool, own_name: str) -> None:
    """Raise Forbidden unless a program on this host sent the request, or one that reaches the admin port.

    `peer` is the address that the connection comes from, and `own_name` is this host's name.
    """
    if "Origin" in headers:
        raise Forbidden(f"a web page may not use the operators' routes; {_REMEDY}")
    is_local = _is_loopback(peer)
    if not is_admin_port and (not is_local or _was_forwarded(headers)):
        raise Forbidden(
            f"with no token, this route serves only programs on its own host, and not through a proxy; "
            f"give the router --admin-port, or {_REMEDY}"
        )
    # A page can point its own name at loopback, and its GET then has no Origin. Only the Host gives it away.
    if is_local and not _is_local_name(headers.get("Host", "localhost"), own_name):
        raise Forbidden(
            f"with no token, this route must be called by an IP address or as localhost; use one, or {_REMEDY}"
        )


def _was_forwarded(headers: CIMultiDict[str]) -> bool:
    return any(map(_FORWARDING_HEADER.match, headers))


@lru_cache(_REMEMBERED)
def _is_loopback(peer: str) -> bool:
    address = _ip_address(peer)
    return address is not None and address.is_loopback


@lru_cache(_REMEMBERED)
def _is_local_name(host: str, own_name: str) -> bool:
    """Whether this is a name that nobody could have registered in the public DNS."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return (
        "." not in name or name.endswith(".localhost") or name == own_name.lower() or bool(_ip_address(name))
    )


def _ip_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def check_browsers_host(
    peer: str, headers: CIMultiDict[str], is_listed: Callable[[str], bool], own_name: str
) -> None:
    """Raise Forbidden if a page on this host seems to have pointed its own name at loopback, to read an open route.

    A proxy on this host passes any name on too, so only requests that look like a browser's are judged.
    """
    if not headers.get("User-Agent", "").startswith("Mozilla/") and "Referer" not in headers:
        return
    host = headers.get("Host", "localhost")
    if _is_loopback(peer) and not (_is_local_name(host, own_name) or is_listed(host)):
        raise Forbidden("a browser may not call the router by this name; list that origin with --cors-origin")
