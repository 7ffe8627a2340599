from pathlib import Path
from typing import Annotated

from typer import Option

from kvbus.base.errors import KvbusError
from kvbus.cli.routing import RoutingOptions, check_seconds, with_routing_options


@with_routing_options
def run(
    shared: RoutingOptions,
    port: Annotated[int, Option(min=1, max=65535, metavar="NUMBER", help="The port to listen on.")] = 8090,
    admin_port: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="NUMBER", help="Move the operators' routes to this port."),
    ] = None,
    admin_host: Annotated[
        str | None, Option(metavar="ADDRESS", help="The interface for --admin-port. [default: 127.0.0.1]")
    ] = None,
    admin_route: Annotated[
        list[str] | None, Option(metavar="PATH", help="Pass this route of the engines on for operators.")
    ] = None,
    api_keys: Annotated[
        Path | None, Option(metavar="FILE", help="Clients' API keys, one on each line. Each is a tenant.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The longest silence from a worker.")] = 600.0,
) -> None:
    """Answer queries over HTTP, and proxy OpenAI and Anthropic requests to the best worker.

    Example: kvbus router ENGINE=http://gpu-1:8000 ENGINE=http://gpu-2:8000
    """

    from kvbus.cli.process import serve
    from kvbus.http.server.certificate import ServerCertificate
    from kvbus.router import service

    check_seconds("--timeout", timeout)
    if admin_host and not admin_port:
        raise KvbusError("--admin-host moves no route without a port; give --admin-port NUMBER")
    router = service.RouterConfig(
        routing=shared.assemble("router", api_keys=api_keys),
        address=(shared.host, port),
        admin_address=(admin_host or "127.0.0.1", admin_port) if admin_port else None,
        tls=ServerCertificate(shared.tls_cert, shared.tls_key) if shared.tls_cert else None,
        admin_routes=admin_route or [],
        timeout=timeout,
    )
    serve(service.run(router))
