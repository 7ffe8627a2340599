"""The fleet's secret, and the CURVE keys that a tap and its readers derive from it."""

import codecs
import hashlib
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from .errors import TapError

_ROUNDS = 100_000  # a recorded handshake lets anyone test guesses at the secret, so each guess is made slow


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


class Keys(NamedTuple):
    tap: KeyPair
    reader: KeyPair


@cache
def keys_of(secret: bytes) -> Keys:
    """A line ending does not count, so that one Secret gives the same keys as a file and as a variable."""
    material = hashlib.pbkdf2_hmac("sha512", secret_in(secret), b"kvbus tap keys 1", _ROUNDS)
    tap, reader = z85.encode(material[:32]), z85.encode(material[32:])
    return Keys(KeyPair(zmq.curve_public(tap), tap), KeyPair(zmq.curve_public(reader), reader))


def secret_in(content: bytes) -> bytes:
    """The secret in a file, which is any bytes, without a byte order mark and line ending."""
    return content.removeprefix(codecs.BOM_UTF8).strip(b"\r\n")


def fleet_secret() -> bytes:
    """The secret in the file that KVBUS_SECRET_FILE names, or else in KVBUS_SECRET. Unset gives b""."""
    if not (path := os.environ.get("KVBUS_SECRET_FILE")):
        return os.environb.get(b"KVBUS_SECRET", b"")
    try:
        secret = secret_in(Path(path).read_bytes())
    except OSError as error:
        raise TapError(f"it cannot read the file that KVBUS_SECRET_FILE names ({error.strerror})") from None
    if not secret:
        raise TapError("the file that KVBUS_SECRET_FILE names is empty")
    return secret
