"""Endpoints as a gateway writes them, which is always with an IP address. No I/O."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_WITH_PORT = re.compile(r"(\[[^\]]+\]|[^:]+):([0-9]{1,5})")
_LONGEST = 64  # characters; it keeps long text out of the cache below


class Endpoint(NamedTuple):
    ip: str  # in its shortest form, so that equal addresses are equal text
    port: int | None  # None stands for all the ports of the address

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


def parse_endpoint(text: str) -> Endpoint | None:
    """Read IP:PORT or a bare IP. Return None for anything else."""
    return _parse(text) if len(text := text.strip()) <= _LONGEST else None


@lru_cache(16384)
def _parse(text: str) -> Endpoint | None:
    host, port = (found[1], int(found[2])) if (found := _WITH_PORT.fullmatch(text)) else (text, None)
    try:
        return Endpoint(str(ipaddress.ip_address(host.strip("[]"))), port)
    except ValueError:
        return None


class Subset:
    """The endpoints of a subset hint. An entry that cannot be read matches nothing."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._endpoints = set(map(parse_endpoint, entries))

    def __contains__(self, endpoint: Endpoint) -> bool:
        return endpoint in self._endpoints or Endpoint(endpoint.ip, None) in self._endpoints
