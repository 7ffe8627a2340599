"""The options that `kvbus router` and `kvbus picker` share, and the settings that they come to."""

import inspect
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvbus.base.errors import KvbusError
from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Checkpoint, LogFormat, LogLevel

if TYPE_CHECKING:
    from kvbus.router.lifecycle import RoutingConfig
    from kvbus.selection import Selector


@dataclass(frozen=True)
class RoutingOptions:
    """Each field is an argument or a flag of the commands that are marked `with_routing_options`."""

    workers: Annotated[
        list[str] | None,
        Argument(metavar="[[ENGINE=]URL]...", help="Engines, for a bridge that runs in this process."),
    ] = None
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML file for that bridge.")] = None
    checkpoint: Checkpoint = None
    bus: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS", help=f"A bus to follow; repeat it for more. [default: {DEFAULT_ADDRESS}]"),
    ] = None
    host: Annotated[str, Option(metavar="ADDRESS", help="The interface to listen on.")] = "127.0.0.1"
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="Serve TLS with this certificate.")] = None
    tls_key: Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")] = None
    alias: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=MODEL]", help="Another name for a model, such as 'claude-*'; repeat it for more."
        ),
    ] = None
    client_route: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="Pass this route of the engines on for clients, even where it drops a tenant's salt.",
        ),
    ] = None
    cors_origin: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN",
            help="Let web pages of this origin, or of any with '*', call the clients' routes.",
        ),
    ] = None
    client_hints: Annotated[
        bool, Option("--client-hints", help="Pass clients' engine hints on, such as kv_transfer_params.")
    ] = False
    tenant_header: Annotated[
        str | None, Option(metavar="NAME", help="The header in which a gateway names each request's tenant.")
    ] = None
    policy: Annotated[
        str, Option(metavar="NAME", help="kv, baseline, least_loaded, round_robin, or a plugin's.")
    ] = "kv"
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting of selection or of the policy."),
    ] = None
    session_header: Annotated[
        str | None, Option(metavar="NAME", help="Keep requests with one value of this header on one worker.")
    ] = None
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Append each request's hashes, for `kvbus replay`.")
    ] = None
    access_log: Annotated[
        str | None,
        Option(metavar="FILE", help="Log each request to an engine's route here; - is standard output."),
    ] = None
    seed: Annotated[int | None, Option(metavar="NUMBER", help="Makes selection repeatable.")] = None
    tokenizer: Annotated[
        list[str] | None,
        Option(metavar="[MODEL=]NAME", help="A Hugging Face tokenizer, for when an engine cannot tokenize."),
    ] = None
    prefer_local: Annotated[bool, Option("--prefer-local", help="Try --tokenizer before the engine.")] = False
    tokenize_timeout: Annotated[
        float,
        Option(metavar="SECONDS", help="If tokenizing takes longer, route the request without its tokens."),
    ] = 2.0
    max_body: Annotated[
        str, Option(metavar="SIZE", help="The largest body of a request, once it is decompressed.")
    ] = "128MiB"
    max_in_flight: Annotated[str, Option(metavar="SIZE", help="The most bytes of bodies held at once.")] = (
        "512MiB"
    )
    unready: Annotated[
        float, Option(metavar="SECONDS", help="The time from SIGTERM until the port closes.")
    ] = 2.0
    grace: Annotated[
        float,
        Option(metavar="SECONDS", help="The time that requests have to finish once the port has closed."),
    ] = 30.0
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"

    def check(self) -> None:
        """Raise a KvbusError for a flag that is wrong whatever the files and the fleet hold."""
        check_seconds("--tokenize-timeout", self.tokenize_timeout)
        check_seconds("--grace", self.grace)
        if not 0 <= self.unready <= 3600:
            raise KvbusError("--unready must be from 0 to 3600 seconds")
        _check_header_name("--session-header", self.session_header, example="X-Session-Id")
        _check_header_name("--tenant-header", self.tenant_header, example="X-Tenant")
        if (self.tenant_header or "").lower() in ("authorization", "x-api-key", "x-kvbus-token"):
            raise KvbusError(
                "--tenant-header names a key's header, and tenants' names are logged; use another"
            )
        if self.tls_key and not self.tls_cert:
            raise KvbusError("--tls-key needs a certificate; give --tls-cert FILE")
        if self.prefer_local and not self.tokenizer:
            raise KvbusError("--prefer-local needs a tokenizer; give --tokenizer NAME")
        if self.checkpoint and not (self.workers or self.config):
            raise KvbusError(
                "--checkpoint is for a bridge in this process, and there is none; "
                "give ENGINE=URL or --config FILE, or give --checkpoint to `kvbus bridge`"
            )

    def assemble(
        self,
        command: str,
        *,
        api_keys: Path | None = None,
    ) -> "RoutingConfig":
        """Read the files and the environment. Only `kvbus router` has `api_keys`."""
        import time

        from kvbus.base.text import key_from_environment
        from kvbus.bridge.config import load
        from kvbus.cli.process import bus_access, bus_address
        from kvbus.http.server.body_budget import BodyBudget
        from kvbus.net.access import secret_from_environment
        from kvbus.router import tracing
        from kvbus.router.aliases import Aliases
        from kvbus.router.core import CoreSettings
        from kvbus.router.embedded_bridge import EmbeddedBridge
        from kvbus.router.lifecycle import RoutingConfig
        from kvbus.router.observers.access_log import AccessLog
        from kvbus.router.observers.trace_file import TraceFile
        from kvbus.router.server.app import ServerSettings
        from kvbus.router.server.cors import Cors
        from kvbus.router.server.credentials import Credentials
        from kvbus.router.server.keys_file import ClientKeys
        from kvbus.upstream.plugin_calls import inference_paths
        from kvbus.upstream.tokenizer import local

        buses = [bus_address(text) for text in self.bus or ()]
        bridge = None
        if self.workers or self.config:
            loaded = load(
                self.config, self.workers or (), next(iter(buses), None), checkpoint=self.checkpoint
            )
            bridge = EmbeddedBridge(loaded, time.monotonic, command, has_more_buses=len(buses) > 1)
            buses[:1] = [bridge.address]
        access = bridge.access if bridge else bus_access()
        server = ServerSettings(
            credentials=Credentials(
                lambda: key_from_environment("KVBUS_ROUTER_TOKEN"), ClientKeys(api_keys) if api_keys else None
            ),
            cors=Cors(self.cors_origin or []),
            max_body=_size("--max-body", self.max_body),
            bodies=BodyBudget(_size("--max-in-flight", self.max_in_flight)),
        )
        client_routes = self.client_route or []
        shared_paths = [path for path in client_routes if path in inference_paths()]
        core = CoreSettings(
            selector=_selector(self.policy, self.settings or [], self.seed),
            tokenize_timeout=self.tokenize_timeout,
            local_tokenizers=local.load(self.tokenizer or ()),
            prefer_local=self.prefer_local,
            kept_token_bytes=server.bodies.most // 4,
            bridge=bridge,
            secret=bridge.secret if bridge else secret_from_environment(),
            read_engine_key=lambda: key_from_environment("KVBUS_API_KEY"),
            checks_client_keys=api_keys is not None,
            session_header=self.session_header,
            tenant_header=self.tenant_header,
            shared_paths=shared_paths,
            aliases=Aliases(self.alias or ()),
            keeps_hints=self.client_hints,
            trace=TraceFile(self.trace) if self.trace else None,
            access_log=AccessLog(self.access_log) if self.access_log else None,
            tracing=tracing.from_environment(f"kvbus-{command}"),
        )
        return RoutingConfig(
            buses=buses or [DEFAULT_ADDRESS],
            access=access,
            bridge=bridge,
            core=core,
            server=server,
            client_routes=[path for path in client_routes if path not in shared_paths],
            unready=self.unready,
            grace=self.grace,
        )


def with_routing_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared options. It gets them, checked and with logs started, as its first argument."""
    shared = inspect.signature(RoutingOptions).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        from kvbus.cli.process import start_logs

        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
        options = RoutingOptions(**{name: given.pop(name) for name in shared})
        start_logs(options.log_format, options.log_level)
        options.check()
        command(options, **given)

    # Typer reads a command's flags from its signature. In --help, the command's own follow --host.
    parameters, place = list(shared.values()), list(shared).index("host") + 1
    parameters[place:place] = list(inspect.signature(command).parameters.values())[1:]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def check_seconds(flag: str, seconds: float) -> None:
    if not 0 < seconds <= 1e6:
        raise KvbusError(f"{flag} must be above 0 and at most a million seconds")


def _check_header_name(flag: str, name: str | None, *, example: str) -> None:
    if name is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise KvbusError(f"{flag} is not a header's name; write it like {example}")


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


def _size(flag: str, text: str) -> int:
    """Read a number of bytes, which may have a unit. A bad one is a KvbusError that names the `flag`."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmg])(i?))?b?", text.strip().lower())
    size = found and float(found[1]) * (1024 if found[3] else 1000) ** " kmg".index(found[2] or " ")
    if not size or size < 1:
        raise KvbusError(f"{flag} {text!r} is not a size; write it like 128MiB, or in bytes")
    return int(size)
