"""ZMQ endpoints and HTTP URLs as users write them. A bad one is a ValueError that says what to write."""

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit


def split(address: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    """The parts of an address that has one of these schemes and a host."""
    try:
        parts = urlsplit(address.strip())
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and len(address.split()) == 1:
            return parts
    except ValueError:
        pass
    raise ValueError(f"is not a usable address; write it like {example}")


def zmq_endpoint(address: str, example: str = "tcp://gpu-1:5557") -> str:
    """Check a tcp:// or ipc:// endpoint, and return it in the form that ZMQ takes."""
    if address.startswith("ipc://") and len(address) > len("ipc://") and "[" not in address:
        return address
    parts = split(address, ("tcp",), example)
    if parts.port is None or parts.path.strip("/") or parts.username:
        raise ValueError(f"must be a host and a port; write it like {example}")
    return f"tcp://{parts.netloc}"


def http_url(address: str) -> str:
    return split(address, ("http", "https"), "http://gpu-1:8000").geturl().rstrip("/")


def host_and_port(address: str) -> str:
    """The address without its scheme, path and any login, as a default name for an engine."""
    parts = urlsplit(address)
    return parts.netloc.rpartition("@")[2] or parts.path


def without_login(address: str) -> str:
    """Remove any user and password, so that the address can be logged or published."""
    parts = re.split(r",(?=\w+://)", address)
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", part, flags=re.DOTALL) for part in parts)


def offset_port(endpoint: str, offset: int) -> str:
    """Add `offset` to the port of a ZMQ endpoint, as engines do for each data-parallel rank.

    For example, `offset_port("tcp://gpu-1:5557", 2)` is "tcp://gpu-1:5559".

    Args:
        endpoint: A tcp:// endpoint. With an offset of 0, any endpoint is returned as it is.
        offset: The number to add.

    Raises:
        ValueError: The endpoint has no TCP port, or the new port would be above 65535.
    """
    if not offset:
        return endpoint
    head, _, port = endpoint.rpartition(":")
    if not endpoint.startswith("tcp://") or int(port) + offset > 65535:
        raise ValueError(f"has no port {offset} further on; use a TCP endpoint with a lower port")
    return f"{head}:{int(port) + offset}"


def is_wildcard(endpoint: str) -> bool:
    return endpoint.startswith("tcp://") and urlsplit(endpoint).hostname in ("*", "0.0.0.0", "::")


def reachable(endpoint: str, url: str) -> str:
    """Turn an endpoint that an engine binds into one that the bridge can connect to.

    For example, `reachable("tcp://*:5557", "http://gpu-1:8000")` is "tcp://gpu-1:5557".

    Args:
        endpoint: The engine's ZMQ endpoint. It is returned as it is unless its host is *, 0.0.0.0 or [::].
        url: The engine's HTTP URL, whose host replaces the wildcard.

    Raises:
        ValueError: An address is malformed, or a wildcard endpoint's port is not a number up to 65535.
    """
    if not is_wildcard(endpoint):
        return endpoint
    host, port = urlsplit(url).hostname or "", urlsplit(endpoint).port
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def is_loopback(address: str) -> bool:
    """Whether only this machine can be at the address. No DNS name counts but localhost, as others can change."""
    return address.startswith("ipc://") or is_loopback_host(urlsplit(address).hostname or "")


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
