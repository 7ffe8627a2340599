from typing import Annotated

from typer import Option

from kvbus.base.errors import KvbusError
from kvbus.cli.routing import RoutingOptions, with_routing_options


@with_routing_options
def run(
    shared: RoutingOptions,
    port: Annotated[int, Option(min=1, max=65535, metavar="NUMBER", help="The port for gateways.")] = 9002,
    health_port: Annotated[
        int, Option(min=1, max=65535, metavar="NUMBER", help="The port for gRPC health probes, with no TLS.")
    ] = 9003,
    metrics_port: Annotated[
        int,
        Option(
            min=1, max=65535, metavar="NUMBER", help="The HTTP port for /metrics, /workers, /report and /ui."
        ),
    ] = 9090,
    plaintext: Annotated[
        bool, Option("--plaintext", help="Use no TLS. The default is a self-signed certificate.")
    ] = False,
    fallbacks: Annotated[
        int,
        Option(
            min=0,
            max=16,
            metavar="COUNT",
            help="More endpoints for the gateway to try in turn. It needs override_host.",
        ),
    ] = 0,
) -> None:
    """Tell an Envoy gateway which worker should serve each request, as its endpoint picker.

    Example: kvbus picker ENGINE=http://gpu-1:8000 ENGINE=http://gpu-2:8000
    """

    import os

    from kvbus.cli.process import serve

    if plaintext and shared.tls_cert:
        raise KvbusError("--plaintext and --tls-cert contradict each other; give one")
    if len({port, health_port, metrics_port}) < 3:
        raise KvbusError("two of --port, --health-port and --metrics-port are the same; give each its own")
    # gRPC's own log lines are in neither of our formats, and it writes one for each failed TLS handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        from kvbus.router import picker_service
        from kvbus.router.picker import certificate
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("grpc", "google", "cryptography"):
            raise
        raise KvbusError(
            "the picker needs an extra; in a kvbus checkout, run: pip install '.[picker]'"
        ) from None

    tls = None if plaintext else certificate.ServedCertificate(shared.tls_cert, shared.tls_key)
    picker = picker_service.PickerConfig(
        routing=shared.assemble("picker"),
        host=shared.host,
        port=port,
        health_port=health_port,
        metrics_port=metrics_port,
        tls=tls,
        fallbacks=fallbacks,
    )
    serve(picker_service.run(picker))
