"""A bridge's settings, from a TOML file or from arguments, checked before anything starts."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvbus import bus
from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.terms import Role
from kvbus.base.text import key_from_environment, read_key, read_text
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.late_start.prompt_file import HotPrompt, read_prompts
from kvbus.bridge.sources import transport_of
from kvbus.net import access, addresses, dns
from kvbus.net.access import Access
from kvbus.plugin import Engine, PollSource, Source, ZmqSource
from kvbus.plugin.ledger import MOST_HELD
from kvbus.plugin.registry import installed

MOST_ENGINES = 4096
ROLE_LABEL = "llm-d.ai/role"

_Parsed = TypeVar("_Parsed")
Text = Annotated[str, Meta(min_length=1, max_length=512)]
_MOST_RANKS = 1024
_Endpoints = Text | int | Annotated[list[Text | int], Meta(min_length=1, max_length=_MOST_RANKS)]
_Port = Annotated[int, Meta(ge=1, le=65535)]
_ANY_ENGINE = "auto"  # the server is asked which engine it is
_POD_URL = "http://pod"  # each Pod's address and port take the place of its host


class WorkerTable(msgspec.Struct, kw_only=True):
    """One [[worker]] table as the user wrote it.

    Attributes:
        engine: The plugin's name, as `kvbus plugins` lists it. With `auto`, the bridge asks the server.
        name: The engine's name, by default its advertised `host:port`. With several ranks, the workers are
            `name/0`, `name/1` and so on.
        url: The root of the engine's HTTP server, which the bridge asks again every 10 seconds. With no URL,
            give `model` and `events`. For Pods that serve TLS, give `https://` and the name in their
            certificate.
        advertise_url: The URL that routers are given, if it is not `url`. Set it in a sidecar, which reaches
            its engine on loopback.
        model: The model name that goes into the hashes, by default the first that the engine serves. Set it
            so that engines which name one model differently match the same queries. Their own names stay as
            aliases.
        events: The engine's ZMQ endpoint or, if it is polled, a URL. It is discovered by default. A bare
            number is a port on the host of `url`, or in each Pod. For ranks on several nodes, give a list
            with an endpoint for each.
        replay: The endpoint from which the engine sends recent events again, in the same forms. Without one,
            lost events cannot be recovered.
        bind: Listen on `events`, for an engine that connects.
        topic: Take only the messages with exactly this topic. By default, any is taken.
        ranks: The number of data-parallel ranks. Rank n is on the ports of `events` and `replay` plus n.
        role: Whether the engine serves whole requests, or only their prefill or decode. By default it is
            discovered, or else `aggregated`. A Pod's label overrides it.
        instance_id: A number for the engine, for clients that need one.
        follow_dns: Follow an engine at each address of the host in `url` or `events`, as behind a headless
            service. The host is looked up every 2 seconds, and each engine is named `address:port` or
            `name@address`.
        pods: Follow an engine in each Pod of this label selector. It is named `POD:PORT`, or
            `POD.NAMESPACE:PORT` with `namespace`, and has `NAME@` before that with `name`.
        port: With `pods`, the port of the engine's HTTP server. A list means an engine at each. A Pod's
            annotation `inference.networking.k8s.io/active-ports` narrows its ports.
        pool: Follow the Pods of this InferencePool, which gives the selector and the ports.
        namespace: The Pods' namespace, by default that of the bridge's service account or kubeconfig.
        role_label: The label that gives each Pod's role. An empty one ignores labels. `prefill-decode`,
            `both` and `encode-prefill-decode` mean `aggregated`, and `encode-prefill` means `prefill`. A Pod
            with neither stage is left out.
        max_blocks: The most blocks to track for a worker. Beyond that, the bridge forgets the oldest blocks
            at the ends of prompts.
        api_key_file: The file of the engine's API key, by default from `KVBUS_API_KEY_FILE` or
            `KVBUS_API_KEY`. It is read again whenever the engine refuses the key.
        ca_file: The CA of an `https` engine's certificate.
        options: The options of the engine's plugin.
    """

    engine: Text
    name: Text | None = None
    url: Text | None = None
    advertise_url: Text | None = None
    model: Text | None = None
    events: _Endpoints | None = None
    replay: _Endpoints | None = None
    bind: bool = False
    topic: str = ""
    ranks: Annotated[int, Meta(ge=1, le=_MOST_RANKS)] = 1
    role: Role | None = None
    instance_id: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    follow_dns: bool = False
    pods: Text | None = None
    port: _Port | Annotated[list[_Port], Meta(min_length=1, max_length=_MOST_RANKS)] | None = None
    pool: Text | None = None
    namespace: Text | None = None
    role_label: str = ROLE_LABEL
    max_blocks: Annotated[int, Meta(ge=1, le=2**30)] = MOST_HELD
    api_key_file: Text | None = None
    ca_file: Text | None = None
    options: dict[str, Any] = {}


class _TopLevel(msgspec.Struct, kw_only=True):
    """The keys at the top of a bridge's config file.

    Attributes:
        bus: The address to publish on: `tcp://IP:PORT` for ZMQ, which also takes PORT + 1, or
            `nats://HOST:PORT`, with commas between the servers of one cluster.
        heartbeat: The seconds between heartbeats. Consumers drop a worker after three are missed, or after 3
            seconds if that is longer.
        load_interval: The seconds between readings of each engine's load, at most 5. With 0, it is not read.
        checkpoint: A folder in which to keep each worker's state across restarts.
        prompts: A file of frequent prompts, which engines may have cached before the bridge started.
        metrics: A port on loopback, or `HOST:PORT`, for `/metrics`, `/health` and `/ready`.
        secret_file: The file of the hash secret, in place of `KVBUS_SECRET` or `KVBUS_SECRET_FILE`.
        reset_by: Who may reset a worker. A drain is taken only from operators, except on ZMQ with no
            `curve_operators`, where it follows this too.
        access: The credentials with which the bridge joins the bus.
        worker: A table for each engine, or for each group of Pods. To start with none, write `worker = []`.
    """

    bus: Text = bus.DEFAULT_ADDRESS
    heartbeat: Annotated[float, Meta(ge=0.001, le=60)] = 1.0
    load_interval: Annotated[float, Meta(ge=0, le=5)] = 1.0
    checkpoint: Text | None = None
    prompts: Text | None = None
    metrics: Text | int | None = None
    secret_file: Text | None = None
    reset_by: Literal["anyone", "operators"] = "anyone"
    access: dict[str, Any] = {}
    worker: Annotated[list[dict[str, Any]], Meta(max_length=MOST_ENGINES)] | None = None


@dataclass(frozen=True)
class PodQuery:
    """The Pods that a [[worker]] table asks for: those of an InferencePool, or else those of a label selector."""

    pool: str | None = None
    selector: str = ""
    ports: tuple[int, ...] = ()  # a pool names its own
    namespace: str | None = None  # by default that of the service account or the kubeconfig

    def __str__(self) -> str:
        what = f"pool:{self.pool}" if self.pool else f"pods:{self.selector}"
        return f"{what} in {self.namespace}" if self.namespace else what


class UncheckedOptions(msgspec.Struct, frozen=True):
    """The options of an entry that names no engine. Fleet discovery checks them once it knows the plugin."""

    given: dict[str, Any]

    def __repr__(self) -> str:
        return "UncheckedOptions(...)"  # they may hold salts


@dataclass(frozen=True)
class InstanceConfig:
    """The checked settings of one instance: a running engine, which has a worker for each rank."""

    name: str
    plugin: (
        Engine[Any] | None
    )  # None, with `UncheckedOptions`, if the server is to be asked which engine it is
    options: msgspec.Struct
    model: str | None = None
    url: str | None = None
    advertised_url: str | None = None
    sources: tuple[Source, ...] = ()  # empty if the engine is to be asked for them
    role: Role | None = None  # None if the engine is to be asked
    instance_id: int | None = None
    max_blocks: int = MOST_HELD
    dns_name: str | None = None  # with `follow_dns`, the name that has an engine at each of its addresses
    api_key: str = field(default="", repr=False, compare=False)  # a new key needs no restart of the instance
    api_key_file: str | None = None
    ca_file: str | None = None
    pods: PodQuery | None = None  # with `pods` or `pool`, the Pods that each have such an engine
    pool_name: str = ""  # of the stream's `Pool`, if it was found among Pods or in DNS
    role_label: str = ROLE_LABEL
    rank_in_pod: int | None = None  # how many data-parallel ranks its Pod has at earlier ports
    secret: bytes = field(default=b"", repr=False)  # the fleet's, for reading a tap
    drained: bool = field(
        default=False, compare=False
    )  # its Pod is leaving or not ready; it needs no restart

    @property
    def engine(self) -> Engine[Any]:
        """Its plugin. Fleet discovery gives only configs that have one."""
        assert self.plugin
        return self.plugin


@dataclass(frozen=True)
class ConfigFile:
    """The file that a config came from, what it held, and how to read it again."""

    path: Path
    content: str
    reload: Callable[[], "BridgeConfig"]


@dataclass(frozen=True)
class BridgeConfig:
    """All the checked settings of a bridge. `load` makes one."""

    bus: str
    instances: tuple[InstanceConfig, ...]
    heartbeat: float = 1.0
    load_interval: float = 1.0  # 0 turns it off
    secret: bytes = field(default=b"", repr=False)
    checkpoint: Path | None = None
    access: Access = field(default_factory=Access)
    metrics: tuple[str, int] | None = None  # the host and port of the HTTP routes
    reset_by: Literal["anyone", "operators"] = "anyone"
    file: ConfigFile | None = field(default=None, compare=False)
    prompts: tuple[HotPrompt, ...] = field(default=(), repr=False, compare=False)


def load(
    path: Path | None,
    arguments: Iterable[str] = (),
    address: str | None = None,
    *,
    metrics: str | None = None,
    checkpoint: Path | None = None,
    prompts: Path | None = None,
    running: bool = False,
) -> BridgeConfig:
    """Join the workers in the file at `path` with the `arguments`, which are each ENGINE=URL[,KEY=VALUE...].

    `address` overrides the file's `bus`, and the next three its keys of those names. `running` says that this is
    a reload, which may remove the last worker. A wrong setting is a KvbusError that names its file and key.
    """
    arguments = list(arguments)
    content = read_text(path) if path else ""
    table = settings.parse_toml(content, path) if path else {}
    file = settings.convert(table, _TopLevel, str(path))
    tables = [(f"{path}: worker {number}", table) for number, table in enumerate(file.worker or (), 1)]
    tables += [(f"argument {number}", _from_argument(text)) for number, text in enumerate(arguments, 1)]
    # A fleet may be empty on purpose, or become so. An empty file is more likely a mistake.
    if not tables and file.worker is None and not (running and table):
        if path:
            raise KvbusError(f"{path}: there are no workers; add a [[worker]] table with `engine` and `url`")
        raise KvbusError("there are no workers; give ENGINE=URL or --config FILE")
    instances = {where: instance_config(table, where) for where, table in tables}
    _check_distinct(instances)

    keys = msgspec.structs.asdict(Access.from_environment()) | {k.lower(): v for k, v in file.access.items()}
    bus_access = settings.convert(keys, Access, f"{path}: access")
    with _errors_prefixed(str(path) if path else "the environment"):
        access.check(bus_access, bridge=True)
        secret = file.secret_file and access.read_secret("secret_file", file.secret_file)
    fleet_secret = secret or access.secret_from_environment()
    listen, prompts_file = metrics or file.metrics, prompts or file.prompts
    named = "--metrics" if metrics else f"{path}: `metrics`"

    def reload() -> BridgeConfig:
        return load(path, arguments, address, metrics=metrics, checkpoint=checkpoint, running=True)

    return BridgeConfig(
        bus=_parsed(bus.parse_address, address or file.bus, "--bus" if address else f"{path}: `bus`"),
        instances=tuple(replace(each, secret=fleet_secret) for each in instances.values()),
        heartbeat=file.heartbeat,
        load_interval=file.load_interval,
        secret=fleet_secret,
        checkpoint=checkpoint or (Path(file.checkpoint) if file.checkpoint else None),
        access=bus_access,
        metrics=None if listen is None else _parsed(_host_and_port, str(listen), named),
        reset_by=file.reset_by,
        prompts=read_prompts(Path(prompts_file)) if prompts_file and not running else (),
        file=ConfigFile(path, content, reload) if path else None,
    )


def instance_config(raw: Mapping[str, Any], where: str) -> InstanceConfig:
    """Check one [[worker]] table. `where` begins each error."""
    lowered_role = {key: str(value).lower() for key, value in raw.items() if key.lower() == "role"}
    table = settings.convert({**raw, **lowered_role}, WorkerTable, where)
    with _errors_prefixed(f"{where}: `engine`"):
        engine = None if table.engine.lower() == _ANY_ENGINE else installed().engine(table.engine)
    with _errors_prefixed(where):
        if pods := _pod_query(table):
            table.url = table.url or _POD_URL
    if not (table.url or engine):
        raise KvbusError(f"{where}: only a `url` can show which engine it is; give one, or name the `engine`")
    if not table.url and not (table.model and table.events):
        missing = "`url`" if not (table.model or table.events) else "`events`" if table.model else "`model`"
        raise KvbusError(f"{where}: {missing} is missing; give the engine's `url`, or `model` and `events`")

    url = table.url and _parsed(addresses.http_url, table.url, f"{where}: `url`").removesuffix("/v1")
    advertised = table.advertise_url and _parsed(
        addresses.http_url, table.advertise_url, f"{where}: `advertise_url`"
    )
    advertised = advertised or url
    sources = _sources(table, url, where)
    if pods:
        _check_in_pod(sources, url or "", where)
    options: msgspec.Struct = UncheckedOptions(table.options)
    if engine:
        options = settings.convert(table.options, engine.options, f"{where}: options")
        with _errors_prefixed(f"{where}: options"):
            _reload(engine, options)
    with _errors_prefixed(where):
        access.tls_context(table.ca_file)
        api_key = table.api_key_file and read_key("api_key_file", table.api_key_file)
        api_key = api_key or key_from_environment("KVBUS_API_KEY")
    dns_name = dns.host_of(url or sources[0].events) if table.follow_dns else None
    if dns_name is not None and (table.bind or table.advertise_url or table.instance_id is not None):
        remedy = "remove `bind`, `advertise_url` and `instance_id`"
        raise KvbusError(f"{where}: `follow_dns` stands for many engines, each at its own address; {remedy}")
    return InstanceConfig(
        name=table.name or str(pods or addresses.host_and_port(advertised or sources[0].events)),
        plugin=engine,
        options=options,
        model=table.model,
        url=url,
        advertised_url=advertised and addresses.without_login(advertised),
        sources=sources,
        role=table.role,
        instance_id=table.instance_id,
        max_blocks=table.max_blocks,
        dns_name=dns_name,
        api_key=api_key,
        api_key_file=table.api_key_file or os.environ.get("KVBUS_API_KEY_FILE"),
        ca_file=table.ca_file,
        pods=pods,
        role_label=table.role_label,
    )


def _pod_query(table: WorkerTable) -> PodQuery | None:
    selector = (table.pods or "").strip()
    if not (selector or table.pool):
        if table.pods or table.port or table.namespace or table.role_label != ROLE_LABEL:
            raise KvbusError(
                "`port`, `namespace` and `role_label` are for Kubernetes; give a label selector as `pods` or an "
                "InferencePool as `pool`, or remove them"
            )
        return None
    if table.pool and (table.pods or table.port):
        raise KvbusError("a `pool` has its own selector and ports; remove `pods` and `port`")
    if not (table.pool or table.port):
        raise KvbusError("`port` is missing; give the port of the engine's HTTP server in each Pod")
    if table.follow_dns or table.bind or table.advertise_url or table.instance_id is not None:
        raise KvbusError(
            "`pods` and `pool` stand for many engines, each at its own address; remove `follow_dns`, `bind`, "
            "`advertise_url` and `instance_id`"
        )
    pool, namespace = _object_name("pool", table.pool), _object_name("namespace", table.namespace)
    if not find_spec("lightkube"):
        raise KvbusError("finding Pods needs an extra; in a kvbus checkout, run: pip install '.[kubernetes]'")
    ports = table.port if isinstance(table.port, list) else [table.port] if table.port else []
    return PodQuery(pool, selector, tuple(dict.fromkeys(ports)), namespace)


def _object_name(key: str, given: str | None) -> str | None:
    name = given and given.strip().lower()  # Kubernetes has no names with capitals
    if given and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name or ""):
        raise KvbusError(f"`{key}` is not a name in Kubernetes; use only letters, digits, hyphens and dots")
    return name


def _check_in_pod(sources: Iterable[Source], url: str, where: str) -> None:
    for source in sources:
        for endpoint, _ in transport_of(source).endpoints():
            if dns.host_of(endpoint) != dns.host_of(url):
                raise KvbusError(
                    f"{where}: each Pod has its own `events` and `replay`; give only their ports"
                )


def _reload(engine: Engine[Any], options: msgspec.Struct) -> None:
    """Read any file that the options name, so that a bad one is an error at the start."""
    try:
        engine.reload(options)
    except KvbusError:
        raise
    except Exception as error:
        raise KvbusError(f"the plugin failed: {type_and_place(error)}; report this to its author") from None


def _from_argument(text: str) -> dict[str, Any]:
    """Read [ENGINE=]URL[,KEY=VALUE...]. A key that is not a [[worker]] table's is one of the plugin's options."""
    engine, equals, rest = text.partition("=")
    if ":" in engine:  # no engine's name has a colon, and every address has
        engine, rest = _ANY_ENGINE, text
    elif not (engine and equals and rest):
        raise KvbusError(
            f"{addresses.without_login(text)!r} is not a URL or ENGINE=URL; `kvbus plugins` lists the engines"
        )
    in_kubernetes, rest = _pods_in_argument(rest)
    url, *pairs = re.split(r",\s*(?=\w+=)", rest)
    if url and "@" not in url and any("@" in pair and not _is_setting(pair) for pair in pairs):
        # The comma is part of a password.
        url, pairs = rest, []
    given: dict[str, list[str]] = {"engine": [engine], **(in_kubernetes or {"url": [url]})}
    for key, _, value in (pair.partition("=") for pair in pairs):
        given.setdefault(key.lower(), []).append(value.strip())
    values = {key: each[0] if len(each) == 1 else each for key, each in given.items()}
    # A misspelt key goes where the nearest known one belongs, so that the error can suggest that.
    plugins = [plugin for name, plugin in installed().added.items() if engine.lower() in (name, _ANY_ENGINE)]
    options = [key for plugin in plugins for key in plugin.options.__struct_fields__]
    keys = [*WorkerTable.__struct_fields__, *options]
    table = {
        k: v
        for k, v in values.items()
        if _is_setting(k) or [*get_close_matches(k, keys), ""][0] not in options
    }
    return {"options": {key: value for key, value in values.items() if key not in table}, **table}


def _pods_in_argument(text: str) -> tuple[dict[str, list[str]], str]:
    """Read pool:NAME or pods:SELECTOR:PORT, in the place of a URL. Return its keys, and the rest of the text."""
    if not re.match(r"(pool|pods):", text, re.IGNORECASE):
        return {}, text
    # A selector has commas and equals signs as settings do, but never a colon, so the port marks its end.
    pattern = r"(?:pool:(?P<pool>[^,]+)|pods:(?P<pods>[^:]+):(?P<port>[0-9]+))(?P<rest>,\s*\w+=.*)?"
    if not (found := re.fullmatch(pattern, text.strip(), re.IGNORECASE)):
        raise KvbusError(
            "Pods are given as ENGINE=pool:NAME or ENGINE=pods:SELECTOR:PORT; write one of those"
        )
    return {key: [found[key]] for key in ("pool", "pods", "port") if found[key]}, found["rest"] or ""


def _is_setting(pair: str) -> bool:
    return pair.partition("=")[0].lower() in WorkerTable.__struct_fields__


def _host_and_port(text: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", text.strip())
    if not parts or not 0 < int(parts[3]) < 65536:
        raise ValueError("is not PORT or HOST:PORT; write it like 7610 or 0.0.0.0:7610")
    return parts[1] or parts[2] or "127.0.0.1", int(parts[3])


def _sources(table: WorkerTable, url: str | None, where: str) -> tuple[Source, ...]:
    events = table.events
    if events is None or (isinstance(events, str) and events.lower().startswith("http")):
        defaults = WorkerTable(engine=table.engine)
        for key in ("replay", "bind", "topic", "ranks"):
            if getattr(table, key) != getattr(defaults, key):
                raise KvbusError(f"{where}: `{key}` goes with a ZMQ `events` endpoint; add one, or remove it")
        return (PollSource(_parsed(addresses.http_url, events, f"{where}: `events`")),) if events else ()

    ranks = len(events) if isinstance(events, list) and table.ranks == 1 else table.ranks

    if isinstance(events, list) and ranks > 1 and not isinstance(table.replay, list | None):
        raise KvbusError(f"{where}: `events` lists an endpoint for each rank, so `replay` must too")

    def endpoint(key: str, given: str | int | list[str | int], rank: int) -> str:
        if isinstance(given, list):
            if len(given) != ranks:
                raise KvbusError(
                    f"{where}: `{key}` lists {len(given)} endpoints for {ranks} ranks; give one for each"
                )
            given, rank = given[rank], 0
        host_url = "http://127.0.0.1" if table.bind and key == "events" else url
        found = _parsed(
            lambda text: addresses.offset_port(_zmq_endpoint(text, host_url), rank),
            str(given),
            f"{where}: `{key}`",
        )
        if addresses.is_wildcard(found) and not (table.bind and key == "events"):
            raise KvbusError(f"{where}: `{key}` has a wildcard host; give the engine's own host")
        return found

    return tuple(
        ZmqSource(
            events=endpoint("events", events, rank),
            replay=None if table.replay is None else endpoint("replay", table.replay, rank),
            bind=table.bind,
            topic=table.topic,
            rank=rank,
        )
        for rank in range(ranks)
    )


def _zmq_endpoint(text: str, url: str | None) -> str:
    """Check an endpoint. A port alone is on the host of `url`."""
    if url and text.strip().isdecimal():
        if not 0 < int(text) < 65536:
            raise ValueError("is not a port; give a number from 1 to 65535")
        text = addresses.reachable(f"tcp://*:{int(text)}", url)
    return addresses.zmq_endpoint(text)


@contextmanager
def _errors_prefixed(where: str) -> Iterator[None]:
    try:
        yield
    except KvbusError as error:
        raise KvbusError(f"{where}: {error}") from None


def _parsed(parse: Callable[[str], _Parsed], text: str, where: str) -> _Parsed:
    try:
        return parse(text)
    except ValueError as error:
        raise KvbusError(f"{where} {error}") from None


def _check_distinct(instances: Mapping[str, InstanceConfig]) -> None:
    names: set[str] = set()
    endpoints: set[tuple[str, str]] = set()
    for where, instance in instances.items():
        if instance.name in names:
            raise KvbusError(f"{where}: the name {instance.name!r} is taken; give each worker its own `name`")
        names.add(instance.name)
        # The endpoints of Pods are in each Pod, so other entries may have the same ports.
        taken = set() if instance.pods else endpoints
        for source in instance.sources:
            for endpoint, topic in transport_of(source).endpoints():
                if (endpoint, topic) in taken:
                    raise KvbusError(
                        f"{where}: {addresses.without_login(endpoint)} is used twice; give each `events` and "
                        "`replay` its own port, and note that rank n adds n to both"
                    )
                taken.add((endpoint, topic))
