"""The bus carries payloads between bridges and consumers, over ZMQ or NATS. It may lose any payload."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbus.base.errors import KvbusError
from kvbus.net import addresses

if TYPE_CHECKING:
    from kvbus.bus.interfaces import BridgeTransport, ConsumerTransport, Listener, Responder
    from kvbus.net.access import Access

DEFAULT_ADDRESS = "tcp://127.0.0.1:7600"
_EXAMPLES = f"{DEFAULT_ADDRESS} or nats://127.0.0.1:4222"


def parse_address(address: str) -> str:
    """Return a bus address in its normal form. A NATS address may list several servers, with commas.

    Raises:
        ValueError: The address is malformed. The message reads on from the address, which it does not quote.
    """
    if addresses.split(address.split(",")[0], ("tcp", "nats", "tls"), _EXAMPLES).scheme == "tcp":
        endpoint = addresses.zmq_endpoint(address, _EXAMPLES)
        addresses.offset_port(endpoint, 1)
        return endpoint
    return ",".join(addresses.split(part, ("nats", "tls"), _EXAMPLES).geturl() for part in address.split(","))


# Each transport is imported on use, so that a command starts fast.


def serve(address: str, responder: Responder, access: Access, *, stream_key: bytes = b"") -> BridgeTransport:
    """Open a bridge's side of the bus. Call this in a running event loop, with a parsed address.

    `stream_key` is that of the hash secret, and empty if there is none.

    Raises:
        KvbusError: `access` has a setting for the other transport, or a ZMQ port cannot be bound.
    """
    on_zmq = address.startswith("tcp://")
    for key in access.__struct_fields__:
        if getattr(access, key) and key.startswith("curve_") != on_zmq:
            raise KvbusError(f"`{key}` would not protect a {'ZMQ' if on_zmq else 'NATS'} bus; remove it")
    if on_zmq:
        from kvbus.bus.zmq import ZmqBridgeTransport

        return ZmqBridgeTransport(address, responder, access)
    from kvbus.bus.nats import NatsBridgeTransport

    return NatsBridgeTransport(address, responder, access, stream_key)


def follow(address: str, listener: Listener, access: Access, *, stream_key: bytes = b"") -> ConsumerTransport:
    """Open a consumer's side of the bus. Call this in a running event loop, with a parsed address.

    With the `stream_key` of the hash secret, it passes on nothing that a stranger has published.
    """
    if address.startswith("tcp://"):
        from kvbus.bus.zmq import ZmqConsumerTransport

        return ZmqConsumerTransport(address, listener, access)
    from kvbus.bus.nats import NatsConsumerTransport

    return NatsConsumerTransport(address, listener, access, stream_key)
