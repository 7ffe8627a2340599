"""The file of clients' API keys, the tenant to which each belongs, and what each tenant may have.

Each line has a key, and then any settings as `NAME=VALUE`, with spaces between them. A `#` starts a comment.

Attributes:
    tenant: The name of the key's tenant. Keys with one name share a cache. By default it is `key-` and the
        first 16 hex digits of the key's SHA-256.
    weight: The tenant's share of an overloaded fleet, relative to the others'. The default is 1.
    priority: The highest priority that the tenant's requests may have. The default is 0.
"""

import hashlib
import logging
import re
import time
from pathlib import Path
from typing import NamedTuple

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_text
from kvbus.base.throttle import Throttle
from kvbus.router.context import Allowance

log = logging.getLogger("kvbus")

_REREAD_SECONDS = 1.0
_UNREADABLE_SECONDS = 30.0  # for which the earlier keys hold, as a file may be missing while it is replaced
_KEY = re.compile(r"[!-~]+")
_SETTINGS = {
    "tenant": (
        re.compile(r"[\w.@-]{1,64}"),
        "a name of up to 64 letters, digits and _.@-, as in KEY tenant=search",
    ),
    "weight": (
        re.compile(r"(?=.*[1-9])[0-9]{0,6}(\.[0-9]{1,6})?"),
        "a number above 0 and under a million, as in weight=2.5",
    ),
    "priority": (re.compile(r"[+-]?[0-9]{1,9}"), "a whole number, as in priority=1"),
}
_JOINED_SETTING = re.compile(rf"[,;]({'|'.join(_SETTINGS)})=", re.IGNORECASE)
_EQUALS = re.compile(r"\s*=\s*")
_COMMENT = re.compile(r"(^|\s)#.*")


class _Contents(NamedTuple):
    tenants: dict[bytes, str]  # by the digest of a key
    numbers: dict[str, dict[str, float]]  # the weight and priority that each tenant is given
    faults: list[str]


class ClientKeys:
    """The file is read again as it is used, so keys can be added and revoked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._warnings = Throttle()
        self._read_at = self._readable_at = time.monotonic()
        self._tenants, self._numbers, faults = _parse(self._text())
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

    def allowance_of(self, tenant: str) -> Allowance:
        """Unless the file says so, a tenant cannot put its requests ahead of others'."""
        numbers = self._numbers.get(tenant, {})
        return Allowance(numbers.get("weight", 1.0), numbers.get("priority", 0))

    def _text(self) -> str:
        return read_text(self._path, setting="--api-keys")

    def _read_again(self, now: float) -> None:
        try:
            self._tenants, self._numbers, faults = _parse(self._text())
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
    contents = _Contents({}, {}, [])
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := _COMMENT.sub("", line).split(maxsplit=1)):
            continue
        digest = _digest(words[0])
        try:
            settings = _settings_on_line(*words)
            tenant = settings.pop("tenant", f"key-{digest.hex()[:16]}")
            numbers = {name: float(value) for name, value in settings.items()}
            earlier = contents.numbers.get(tenant, {})
            if contents.tenants.get(digest, tenant) != tenant:
                raise ValueError("the key is on an earlier line too, with another tenant; keep one of them")
            if differing := [name for name, value in numbers.items() if earlier.get(name, value) != value]:
                raise ValueError(
                    f"an earlier line gives this tenant another {differing[0]}; keep one of them"
                )
            contents.tenants[digest] = tenant
            contents.numbers[tenant] = earlier | numbers
        except ValueError as error:
            contents.faults.append(f"line {number}: {error}")
    return contents


def _settings_on_line(key: str, rest: str = "") -> dict[str, str]:
    """The errors never quote the line, as any word of it may be a key."""
    if not _KEY.fullmatch(key):
        raise ValueError("the key is not ASCII; put one key on each line")
    if _is_setting(key):
        raise ValueError("the key must come first; write it like KEY tenant=search")
    if _JOINED_SETTING.search(key) or (rest and key.endswith((",", ";"))):
        raise ValueError(
            "only spaces may part a key from its settings; write it like KEY tenant=search weight=2"
        )
    settings: dict[str, str] = {}
    for word in _EQUALS.sub("=", rest).split():
        name, _, value = word.partition("=")
        if (name := name.lower()) not in _SETTINGS or name in settings:
            raise ValueError(
                "a key has no space in it, and only its tenant, weight and priority may follow, each once; "
                "write it like KEY tenant=search weight=2 priority=1"
            )
        pattern, wanted = _SETTINGS[name]
        if not pattern.fullmatch(value):
            raise ValueError(f"the {name} must be {wanted}")
        settings[name] = value
    return settings


def _is_setting(word: str) -> bool:
    name, _, value = word.partition("=")
    # A key in base64 may end in equals signs.
    return name.lower() in _SETTINGS and bool(value.strip("="))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
