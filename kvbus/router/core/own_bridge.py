"""What the core asks of a bridge that runs in the router's process."""

from collections.abc import Sequence
from typing import Protocol

from kvbus.plugin import Prompt, Scope
from kvbus.router.client.pool import Tls
from kvbus.stream.messages import Description


class OwnBridge(Protocol):
    """`EmbeddedBridge` is one. A router that only follows other bridges has `NoBridge` in its place."""

    def descriptions(self) -> dict[str, Description | None]:
        """The bridge's workers by name, whether or not the bus has carried them to the index."""

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Pass on a request's adapter and salt, for engines whose events do not name them."""

    def routed(self, worker: str, prompt: Prompt | None, notices: Sequence[str]) -> None:
        """Say that a request is about to be sent to this worker. It must return at once.

        `prompt` is None unless its tokens are known and it has no media. `notices` are from `Dialect.notices`.
        """

    def rediscover(self, url: str) -> None:
        """Have the bridge ask this engine about itself soon, because its adapters have changed."""

    def tls(self, url: str) -> Tls:
        """How to check this engine's certificate."""

    def api_key(self, url: str) -> str:
        """This engine's API key in the bridge's config, or an empty string."""

    def reread_api_key(self, url: str) -> None:
        """Read that key's file again, if it has one. This may raise a KvbusError."""


class NoBridge:
    """Stands in for the bridge of a router that has none."""

    def descriptions(self) -> dict[str, Description | None]:
        return {}

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        pass

    def routed(self, worker: str, prompt: Prompt | None, notices: Sequence[str]) -> None:
        pass

    def rediscover(self, url: str) -> None:
        pass

    def tls(self, url: str) -> Tls:
        return Tls()

    def api_key(self, url: str) -> str:
        return ""

    def reread_api_key(self, url: str) -> None:
        pass
