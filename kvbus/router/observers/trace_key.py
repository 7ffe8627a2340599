"""The key of a trace's hashes. Routers need the same one for their traces to join, and it is never in a trace."""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from kvbus.base.state import state_home

log = logging.getLogger("kvbus")

_BYTES = 32


def trace_key(secret: bytes) -> bytes:
    """It follows from the hash secret. Without one, it is random, and is kept for this user's other routers."""
    if not secret:
        try:
            secret = _kept_secret()
        except OSError as error:
            log.warning(
                "cannot keep the trace's key (%s), so it will join no other; set KVBUS_SECRET or XDG_STATE_HOME",
                error.strerror or error,
            )
            secret = os.urandom(_BYTES)
    return blake3(secret, derive_key_context="kvbus trace key 1").digest()


def _kept_secret() -> bytes:
    if not (home := state_home()):
        raise OSError("the user has no home")
    path = Path(home, "trace.key")
    if not path.exists():
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With a link, routers that start together all get the whole of the first one's file.
        with tempfile.NamedTemporaryFile(dir=home, buffering=0) as file, suppress(FileExistsError):
            file.write(os.urandom(_BYTES))
            os.link(file.name, path)
    if len(secret := path.read_bytes()) < _BYTES:
        raise OSError(f"{path} is cut short")
    return secret
