"""What a transport offers to each side, and what it needs from it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

from blake3 import blake3


class Responder(Protocol):
    """A bridge, as the bus sees it. `largest` is the size of payload to aim for."""

    def when_open(self, greet: Callable[[], None]) -> None:
        """Call this at once, or when a bridge that is starting has found its workers."""

    def greet(self, largest: int) -> list[bytes]:
        """Payloads for a consumer that has just arrived."""

    def beat(self, largest: int) -> None:
        """Publish every worker's heartbeat now, as the bus has just come up."""

    def answer(self, request: bytes, largest: int) -> list[bytes]: ...


class BridgeEnd(Protocol):
    @property
    def largest(self) -> int: ...

    @property
    def connected(self) -> bool:
        """Whether what is published can reach a consumer."""

    def publish(self, model: str, payload: bytes) -> None: ...

    async def close(self) -> None: ...


class Peer(Protocol):
    """One bridge, as a consumer sees it. It stays the same object until it is `gone`."""

    name: str

    def ask(self, request: bytes) -> None:
        """The answer, if any, comes to the listener like any other payload."""


class Listener(Protocol):
    """A consumer, as the bus sees it."""

    models: frozenset[str] | None  # whose streams it wants; None for all

    def receive(self, peer: Peer, payload: bytes) -> None: ...

    def gone(self, peer: Peer) -> None: ...


class ConsumerEnd(Protocol):
    def waiting_for(self) -> str | None:
        """None once the bridges that are there have greeted this consumer; until then, the reason."""

    async def close(self) -> None: ...


@lru_cache(4096)
def model_tag(model: str) -> str:
    """A model's name, made safe for a topic or a subject."""
    return blake3(model.encode(errors="surrogatepass")).hexdigest(8)
