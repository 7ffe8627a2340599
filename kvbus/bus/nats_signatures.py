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


class ReplayGuard:
    """Tells a bridge's new messages from recorded ones, given their signed counts.

    A consumer's inbox has a random name, so a message that is signed for it was made since the consumer started.
    """

    def __init__(self) -> None:
        self._first_counts: dict[str, int] = {}  # of each bridge's first message to the inbox
        self._latest_counts: dict[str, int] = {}  # by subject, as order holds only within one

    def knows(self, bridge: str) -> bool:
        return bridge in self._first_counts

    def is_new(self, bridge: str, subject: str, count: int) -> bool:
        """For a bridge that it does not know yet, give only a message to the inbox."""
        first = self._first_counts.setdefault(bridge, count)
        if count < first or count <= self._latest_counts.get(subject, 0):
            return False
        self._latest_counts[subject] = count
        return True


def signed_count(key: bytes, subject: str, payload: bytes, header: str) -> int:
    """The message's number among all that its bridge has sent, or 0 if the header does not prove it."""
    if not (parts := re.fullmatch(r"([0-9]{1,19}) ([0-9a-f]{64})", header)):
        return 0
    count = int(parts[1])
    return count if hmac.compare_digest(parts[2], _signature(key, subject, count, payload)) else 0


def _signature(key: bytes, subject: str, count: int, payload: bytes) -> str:
    return blake3(f"{subject} {count} ".encode(), key=key).update(payload).hexdigest()
