"""The file of clients' API keys, and the tenant to which each belongs."""

import hashlib
import logging
import re
import time
from pathlib import Path
from typing import NamedTuple

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_text
from kvbus.base.throttle import Throttle

log = logging.getLogger("kvbus")

_REREAD_SECONDS = 1.0
_UNREADABLE_SECONDS = 30.0  # for which the earlier keys hold, as a file may be missing while it is replaced
_KEY = re.compile(r"[!-~]+")
_TENANT = re.compile(r"tenant\s*=\s*([\w.@-]{1,64})", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")


class _Contents(NamedTuple):
    tenants: dict[bytes, str]  # by the digest of a key
    faults: list[str]


class ClientKeys:
    """The file is read again as it is used, so keys can be added and revoked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._warnings = Throttle()
        self._read_at = self._readable_at = time.monotonic()
        self._tenants, faults = _parse(self._text())
        if faults:
            raise KvbusError(f"`--api-keys`: {path}, {faults[0]}")
        if not self._tenants:
            raise KvbusError(f"`--api-keys`: {path} has no key; put one on each line")

    def tenant_of(self, key: str) -> str | None:
        """The name of the key's tenant, or None if the file does not have the key."""
        now = time.monotonic()
        # An editor empties a file before it writes it, so an empty one is not trusted for a whole interval.
        if now > self._read_at + _REREAD_SECONDS or not self._tenants:
            self._read_at = now
            self._read_again(now)
        # Digests are compared, so the time that a lookup takes tells nothing about a key.
        return self._tenants.get(_digest(key))

    def reload(self) -> None:
        self._read_again(time.monotonic())

    def _text(self) -> str:
        return read_text(self._path, setting="--api-keys")

    def _read_again(self, now: float) -> None:
        try:
            self._tenants, faults = _parse(self._text())
        except KvbusError as error:
            # The edit that broke the file may have revoked a key.
            if now > self._readable_at + _UNREADABLE_SECONDS:
                self._tenants = {}
            if self._warnings.allows(("read", not self._tenants), now):
                then = f"The earlier keys hold for up to {_UNREADABLE_SECONDS:g} s"
                log.warning("%s. %s", error, then if self._tenants else "Every client is refused")
            return
        self._readable_at = now
        if faults and self._warnings.allows("line", now):
            log.warning("`--api-keys`: %s, %s. Its other lines are in force", self._path, faults[0])
        if not self._tenants and self._warnings.allows("empty", now):
            log.warning("`--api-keys`: %s has no key, so every client is refused", self._path)


def _parse(text: str) -> _Contents:
    """A faulty line must not hold up the revoking of another key, so it is only skipped."""
    contents = _Contents({}, [])
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := _COMMENT.sub("", line).split(maxsplit=1)):
            continue
        digest = _digest(words[0])
        try:
            tenant = _tenant_on_line(*words)
            if contents.tenants.setdefault(digest, tenant) != tenant:
                raise ValueError("the key is on an earlier line too, with another tenant; keep one of them")
        except ValueError as error:
            contents.faults.append(f"line {number}: {error}")
    return contents


def _tenant_on_line(key: str, rest: str = "") -> str:
    """The errors never quote the line, as any word of it may be a key."""
    if not _KEY.fullmatch(key):
        raise ValueError("the key is not ASCII; put one key on each line")
    if _TENANT.match(key):
        raise ValueError("the key must come first; write it like KEY tenant=search")
    if not rest:
        return f"key-{_digest(key).hex()[:16]}"
    if not (named := _TENANT.fullmatch(rest.strip())):
        raise ValueError(
            "a key has no space in it, and only its tenant may follow; write it like KEY tenant=search, "
            "with a name of up to 64 letters, digits and _.@-"
        )
    return named[1]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
