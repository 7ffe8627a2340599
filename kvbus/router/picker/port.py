"""A gRPC port of the picker."""

from collections.abc import Sequence

import grpc

from kvbus.base.errors import KvbusError
from kvbus.http.server.listener import bind
from kvbus.router.picker.certificate import ServedCertificate

_LARGEST_MESSAGE = 2**31 - 1  # that gRPC allows
# A gateway with no health check learns that a picker is leaving only by connecting to its Service again. So each
# connection takes new streams for this many seconds, give or take a tenth. Those that it has go on to their end.
CONNECTION_AGE = 4.0
_BURST = 100_000  # streams that may arrive before the event loop takes them up; gRPC refuses any more


async def open_port(
    handlers: Sequence[grpc.GenericRpcHandler],
    host: str,
    port: int,
    *,
    tls: ServedCertificate | None,
    largest_message: int,
    flags: str,
) -> grpc.aio.Server:
    """Start a server, or raise a KvbusError that names the `flags`. Its `stop` lets the open streams finish."""
    options = {
        "grpc.so_reuseport": 0,  # or a second picker on this port would silently take half of the streams
        "grpc.max_receive_message_length": min(largest_message, _LARGEST_MESSAGE),
        "grpc.server.max_pending_requests": _BURST,
        "grpc.server.max_pending_requests_hard_limit": _BURST,
        "grpc.max_connection_age_ms": int(1000 * CONNECTION_AGE),
        "grpc.http2.max_ping_strikes": 0,  # a gateway may send keep-alive pings as often as it likes
    }
    server = grpc.aio.server(handlers=handlers, options=list(options.items()))
    # gRPC does not say why it cannot listen, so the address is tried here first.
    for trial in bind(host, port, flags):
        trial.close()
    address = f"[{host or '::'}]:{port}" if ":" in host or not host else f"{host}:{port}"
    try:
        if tls:
            server.add_secure_port(address, tls.credentials())
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        remedy = f"give another {flags}{', or a certificate with an RSA or P-256 key' if tls else ''}"
        raise KvbusError(f"gRPC cannot listen on {address}; {remedy}") from None
    await server.start()
    return server
