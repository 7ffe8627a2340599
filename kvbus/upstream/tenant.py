"""A tenant's own cache salts and response ids. Every router with the same hash secret derives the same. No I/O."""

import hmac
import re
import secrets
from dataclasses import dataclass, field

import msgspec

_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{32})([0-9a-f]{16})")


@dataclass(frozen=True)
class Tenant:
    """The clients who may share cached prompts and stored responses."""

    name: str
    secret: bytes = field(repr=False)  # of the canonical hash

    def salt(self, clients_salt: str | None) -> str:
        """The salt to send in place of the client's own. It is 64 hex digits, which every engine takes."""
        return self._derive("cache salt", clients_salt or "")

    def new_response_id(self) -> str:
        """An id that shows its owner, even to a router that has never seen it."""
        unique = secrets.token_hex(16)
        return f"resp_{unique}{self._mark(unique)}"

    def owns(self, response_id: str) -> bool:
        parts = _RESPONSE_ID.fullmatch(response_id)
        return parts is not None and hmac.compare_digest(parts[2], self._mark(parts[1]))

    def _mark(self, unique: str) -> str:
        return self._derive("response id", unique)[:16]

    def _derive(self, purpose: str, text: str) -> str:
        # A list keeps the parts apart, so that no tenant's name and salt run together into another's.
        message = msgspec.msgpack.encode([purpose, self.name, text])
        return hmac.digest(self.secret, message, "sha256").hex()
