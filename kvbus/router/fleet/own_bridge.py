"""What the router asks of a bridge that runs in its own process."""

from collections.abc import Sequence
from typing import Protocol

from kvbus.http.client.pool import Tls
from kvbus.plugin import Prompt, Scope
from kvbus.stream.messages import Description
from kvbus.upstream.client import ApiKey


class OwnBridge(Protocol):
    """`EmbeddedBridge` is one. This keeps the bridge's code from being imported where there is none."""

    def descriptions(self) -> dict[str, Description | None]:
        """The bridge's workers by name, whether or not the bus has carried them to the index."""

    def catch_up(self) -> None:
        """Have the index take in the small changes that the bridge is gathering, without waiting for their turn."""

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

    def api_key(self, url: str) -> ApiKey | None:
        """This engine's API key, if the bridge's config has one."""
