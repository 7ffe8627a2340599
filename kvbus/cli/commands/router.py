import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvbus.base.errors import KvbusError
from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Checkpoint, LogFormat, LogLevel

if TYPE_CHECKING:
    from kvbus.selection import Selector


def run(
    workers: Annotated[
        list[str] | None, Argument(metavar="[ENGINE=URL]...", help="Engines for a bridge in this process.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML file for that bridge.")] = None,
    checkpoint: Checkpoint = None,
    bus: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS", help=f"A bus to follow; repeat it for more. [default: {DEFAULT_ADDRESS}]"),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The interface to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, metavar="NUMBER", help="The port to listen on.")] = 8090,
    admin_port: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="NUMBER", help="Move the operators' routes to this port."),
    ] = None,
    admin_host: Annotated[
        str | None, Option(metavar="ADDRESS", help="The interface for --admin-port. [default: 127.0.0.1]")
    ] = None,
    api_keys: Annotated[
        Path | None, Option(metavar="FILE", help="Clients' API keys, one on each line.")
    ] = None,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="Serve HTTPS with this certificate.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")] = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Allow only these web origins. [default: *]")
    ] = None,
    client_route: Annotated[
        list[str] | None, Option(metavar="PATH", help="Pass this route of the engines on for clients.")
    ] = None,
    admin_route: Annotated[
        list[str] | None, Option(metavar="PATH", help="Pass this route of the engines on for operators.")
    ] = None,
    policy: Annotated[
        str, Option(metavar="NAME", help="kv, baseline, least_loaded, round_robin, or a plugin's.")
    ] = "kv",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting of selection or of the policy."),
    ] = None,
    session_header: Annotated[
        str | None, Option(metavar="NAME", help="Keep requests with one value of this header on one worker.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Append each request's hashes, for `kvbus replay`.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="NUMBER", help="Makes selection repeatable.")] = None,
    tokenizer: Annotated[
        list[str] | None,
        Option(metavar="[MODEL=]NAME", help="A Hugging Face tokenizer, for when an engine cannot tokenize."),
    ] = None,
    prefer_local: Annotated[
        bool, Option("--prefer-local", help="Try --tokenizer before the engine.")
    ] = False,
    tokenize_timeout: Annotated[
        float, Option(metavar="SECONDS", help="After this, a request is routed by load.")
    ] = 2.0,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The longest silence from a worker.")] = 600.0,
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest body of a request.")] = "128MiB",
    max_in_flight: Annotated[
        str, Option(metavar="SIZE", help="The most bytes of bodies held at once.")
    ] = "512MiB",
    unready: Annotated[float, Option(metavar="SECONDS", help="From SIGTERM until the port closes.")] = 2.0,
    grace: Annotated[float, Option(metavar="SECONDS", help="For requests to finish after that.")] = 30.0,
    access_log: Annotated[
        str | None, Option(metavar="FILE", help="Log each proxied request here; - is standard output.")
    ] = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Answer queries over HTTP, and proxy OpenAI and Anthropic requests to the best worker.

    Example: kvbus router ENGINE=http://gpu-1:8000 ENGINE=http://gpu-2:8000
    """

    import time

    from kvbus.bridge.config import load
    from kvbus.cli.process import bus_access, bus_address, hash_secret, serve, start_logs
    from kvbus.net.access import secret_from_environment
    from kvbus.router import service
    from kvbus.router.core import local_tokenizer
    from kvbus.router.core.own_bridge import NoBridge
    from kvbus.router.core.router import CoreSettings
    from kvbus.router.core.tokenizing import TokenizerSettings
    from kvbus.router.core.trace_file import TraceFile
    from kvbus.router.embedded_bridge import EmbeddedBridge
    from kvbus.router.server.access_log import AccessLog
    from kvbus.router.server.app import ServerSettings
    from kvbus.router.server.bodies import BodyBudget, parse_size
    from kvbus.router.server.cors import Cors
    from kvbus.router.server.credentials import ClientKeys, Credentials
    from kvbus.router.server.listener import server_tls

    start_logs(log_format, log_level)
    for flag, seconds in (("tokenize-timeout", tokenize_timeout), ("timeout", timeout), ("grace", grace)):
        if not 0 < seconds <= 1e6:
            raise KvbusError(f"--{flag} must be above 0 and at most a million seconds")
    if not 0 <= unready <= 3600:
        raise KvbusError("--unready must be from 0 to 3600 seconds")
    if session_header is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", session_header):
        raise KvbusError("--session-header is not a header's name; write it like X-Session-Id")
    if admin_host and not admin_port:
        raise KvbusError("--admin-host moves no route without a port; give --admin-port NUMBER")
    if tls_key and not tls_cert:
        raise KvbusError("--tls-key needs a certificate; give --tls-cert FILE")
    if prefer_local and not tokenizer:
        raise KvbusError("--prefer-local needs a tokenizer; give --tokenizer NAME")
    buses = [bus_address(text) for text in bus or ()]
    bridge = None
    if workers or config:
        loaded = load(config, workers or (), next(iter(buses), None), checkpoint=checkpoint)
        bridge = EmbeddedBridge(loaded, time.monotonic)
        buses[:1] = [bridge.address]
    elif checkpoint:
        raise KvbusError(
            "--checkpoint is for a bridge in this process, and there is none; "
            "give ENGINE=URL or --config FILE, or give --checkpoint to `kvbus bridge`"
        )
    access = bridge.access if bridge else bus_access()
    token = secret_from_environment("KVBUS_ROUTER_TOKEN")
    if token and not token.strip():
        raise KvbusError("KVBUS_ROUTER_TOKEN is blank; give a token, or unset it")
    server = ServerSettings(
        credentials=Credentials(token.strip(), ClientKeys(api_keys) if api_keys else None),
        cors=Cors(cors_origin or ["*"]),
        max_body=parse_size("--max-body", max_body),
        bodies=BodyBudget(parse_size("--max-in-flight", max_in_flight)),
        access_log=AccessLog(access_log) if access_log else None,
    )
    core = CoreSettings(
        selector=_selector(policy, settings or [], seed),
        tokenizer=TokenizerSettings(tokenize_timeout, local_tokenizer.load(tokenizer or ()), prefer_local),
        bridge=bridge or NoBridge(),
        secret=bridge.secret if bridge else hash_secret(),
        read_engine_key=lambda: secret_from_environment("KVBUS_API_KEY").decode(errors="replace").strip(),
        checks_client_keys=api_keys is not None,
        session_header=session_header,
        trace=TraceFile(trace) if trace else None,
    )
    router = service.RouterConfig(
        buses=buses or [DEFAULT_ADDRESS],
        access=access,
        bridge=bridge,
        core=core,
        server=server,
        address=(host, port),
        admin_address=(admin_host or "127.0.0.1", admin_port) if admin_port else None,
        tls=server_tls(tls_cert, tls_key) if tls_cert else None,
        client_routes=client_route or [],
        admin_routes=admin_route or [],
        timeout=timeout,
        unready=unready,
        grace=grace,
    )
    serve(service.run(router))


def _selector(policy: str, pairs: list[str], seed: int | None) -> "Selector":
    from kvbus.base.settings import convert, suggest
    from kvbus.selection import Selector, Settings, make_policy

    options = make_policy(policy).__struct_fields__
    known = (*options, *Settings.__struct_fields__)
    given = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise KvbusError(f"--set {pair!r} is not KEY=VALUE; write it like --set guess_seconds=2")
        if (key := key.lower().replace("-", "_")) not in known:
            raise KvbusError(f"--set: unknown key `{key}`; {suggest(key, known)}")
        given[key] = value
    settings = convert({key: value for key, value in given.items() if key not in options}, Settings, "--set")
    return Selector(make_policy(policy, {key: given[key] for key in given if key in options}), settings, seed)
