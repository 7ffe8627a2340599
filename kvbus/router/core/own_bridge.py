"""What the core asks of a bridge that runs in the router's process."""

from typing import Any

from kvbus.plugin import Scope
from kvbus.stream.messages import Description


class OwnBridge:
    """As it stands, this is a router without a bridge of its own. `EmbeddedBridge` overrides each method."""

    def descriptions(self) -> dict[str, Description | None]:
        """The bridge's workers by name, whether or not the bus has carried them to the index."""
        return {}

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Pass on a request's adapter and salt, for engines whose events do not name them."""

    def tls_options(self, url: str) -> dict[str, Any]:
        """The arguments with which an aiohttp request checks this engine's certificate."""
        return {}
