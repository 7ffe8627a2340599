"""Signs what a bridge sends over NATS, where a server with no login lets anyone publish under any subject.

Without this, a stranger could advertise a worker of its own and be sent prompts, or publish a drain or a router's
report without asking the bridge. schemas/README.md specifies the header.
"""

import hmac
import itertools
import re

from blake3 import blake3

HEADER = "Kvbus-Signature"


class Signer:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._counts = itertools.count(1)

    def sign(self, subject: str, payload: bytes) -> str:
        count = next(self._counts)
        return f"{count} {_signature(self._key, subject, count, payload)}"


def signed_count(key: bytes, subject: str, payload: bytes, header: str) -> int:
    """The message's number among all that its bridge has sent, or 0 if the header does not prove it."""
    if not (parts := re.fullmatch(r"([0-9]{1,19}) ([0-9a-f]{64})", header)):
        return 0
    count = int(parts[1])
    return count if hmac.compare_digest(parts[2], _signature(key, subject, count, payload)) else 0


def _signature(key: bytes, subject: str, count: int, payload: bytes) -> str:
    return blake3(f"{subject} {count} ".encode(), key=key).update(payload).hexdigest()
