"""Decides who may use a route: by the router's token, or by a client's API key."""

import hashlib
import hmac
import logging
import re
import time
from collections.abc import Mapping
from pathlib import Path

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_text
from kvbus.base.throttle import Throttle
from kvbus.http.errors import Unauthorized
from kvbus.router.frontend.headers import TOKEN_HEADER
from kvbus.router.server.routes import Route

log = logging.getLogger("kvbus")

_REREAD_SECONDS = 1.0


class ClientKeys:
    """The API keys in a file, one on each line. The file is read again as it is used, so keys can be rotated."""

    def __init__(self, path: Path) -> None:
        self._path, self._warnings = path, Throttle()
        self._digests, self._read_at = self._read(), time.monotonic()

    def identify(self, key: str) -> bytes | None:
        """The key's digest, which stands for its client, or None if the file does not have it."""
        if (now := time.monotonic()) > self._read_at + _REREAD_SECONDS:
            self._read_at = now
            try:
                self._digests = self._read()
            except KvbusError as error:
                if self._warnings.allows("read", now):
                    log.warning("%s. The earlier keys still hold", error)
        # Digests are compared, so the time that a lookup takes tells nothing about a key.
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        return digest if digest in self._digests else None

    def _read(self) -> set[bytes]:
        lines = [line.strip() for line in read_text(self._path, setting="--api-keys").splitlines()]
        keys = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
        if not keys:
            raise KvbusError(f"`--api-keys`: {self._path} has no key; put one on each line")
        for number, key in keys.items():
            if not re.fullmatch(r"[!-~]+", key):
                raise KvbusError(
                    f"`--api-keys`: a key in {self._path} (line {number}) has a space or is not ASCII; "
                    "put one key on each line"
                )
        return {hashlib.sha256(key.encode()).digest() for key in keys.values()}


class Credentials:
    """The token opens every route. A key opens the clients' routes. With neither set, all are open."""

    def __init__(self, token: bytes, keys: ClientKeys | None) -> None:
        self.token, self.keys = token, keys

    def check(self, route: Route | None, headers: Mapping[str, str]) -> bytes | None:
        """Raise Unauthorized unless these headers may use the route, or may learn that there is none.

        Return the client's identity, if it was a key that let it in.
        """
        audience = route.audience if route else "clients" if self.keys else "operators"
        if audience == "anyone":
            return None
        if self.token and hmac.compare_digest(headers.get(TOKEN_HEADER, "").encode("latin-1"), self.token):
            return None
        if audience == "clients" and self.keys:
            scheme, _, bearer = headers.get("Authorization", "").partition(" ")
            for key in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")):
                if client := self.keys.identify(key):
                    return client
            raise Unauthorized("the API key is missing or wrong; send it as a bearer token, or in X-Api-Key")
        if self.token:
            raise Unauthorized(f"send the router's token in the header {TOKEN_HEADER}")
        return None
