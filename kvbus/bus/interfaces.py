"""The interfaces between a transport (ZMQ or NATS) and its two users, the bridge and the consumer.

A bridge is a `Responder`, and publishes through a `BridgeTransport`. A consumer is a `Listener`, and holds a
`ConsumerTransport`, which presents each bridge to it as a `Peer`. A bridge greets each new consumer with the
heartbeats of all its workers, so that the consumer need not wait for the next ones.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

from blake3 import blake3


class Requester(NamedTuple):
    """Whoever has sent a request to a bridge."""

    reply: Callable[[bytes], None]  # sends it a payload, now or later
    is_operator: bool = False  # whether the bus vouches for that
    has_roles: bool = False  # whether the bus tells operators from others at all
    is_stranger: bool = False  # whether it may be on another machine, and the bus has asked it for no key


class Responder(Protocol):
    """What a transport needs from a bridge. `largest` is the payload size to aim for, in bytes."""

    def when_open(self, greet: Callable[[], None]) -> None:
        """Call `greet` now or, if the bridge is still starting, once it has found its workers."""

    def greet(self, largest: int) -> list[bytes]:
        """Return the payloads for a consumer that has just connected."""

    def send_heartbeats(self, largest: int) -> None:
        """Publish every worker's heartbeat now, as the bus has just come up."""

    def answer(self, request: bytes, largest: int, requester: Requester) -> None:
        """Reply to a request, such as one for a snapshot page."""


class BridgeTransport(Protocol):
    """A bridge's side of the bus."""

    @property
    def largest(self) -> int:
        """The payload size to aim for, in bytes."""

    @property
    def connected(self) -> bool:
        """Whether what is published can reach a consumer."""

    def publish(self, model: str, payload: bytes) -> None:
        """Send a payload to the consumers that follow this model. This never waits."""

    async def watch(self) -> None:
        """Raise a KvbusError if the bus turns out to be unsafe to publish on. Return if it cannot."""

    async def close(self) -> None: ...


class Peer(Protocol):
    """One bridge, as a consumer sees it. It stays the same object until `Listener.gone` reports it."""

    name: str
    relayed: bool  # whether payloads come through a server, so that even the first may have waited in a queue

    def ask(self, request: bytes) -> None:
        """Send a request to the bridge. Any answer reaches the listener like any other payload."""


class Listener(Protocol):
    """What a transport needs from a consumer."""

    models: frozenset[str] | None  # the models to subscribe to, or None for all

    def receive(self, peer: Peer, payload: bytes) -> None: ...

    def gone(self, peer: Peer) -> None:
        """Forget this bridge's workers, as the connection to it has ended."""


class ConsumerTransport(Protocol):
    """A consumer's side of the bus, for one address."""

    def waiting_for(self) -> str | None:
        """Return why the bridges at this address have not greeted the consumer yet, or None if they have."""

    def command(self, peer: Peer, request: bytes) -> None:
        """As `peer.ask`, but in the way that only an operator may."""

    async def close(self) -> None: ...


@lru_cache(4096)
def model_tag(model: str) -> str:
    """Return a short hash of a model's name, which is safe in a ZMQ topic or a NATS subject."""
    return blake3(model.encode(errors="surrogatepass")).hexdigest(8)
