"""A bridge's settings, from a TOML file or from arguments, checked before anything starts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvbus import addresses, bus, settings
from kvbus.errors import KvbusError
from kvbus.plugin import Engine, PollSource, Source, ZmqSource
from kvbus.plugin.registry import installed

Text = Annotated[str, Meta(min_length=1, max_length=512)]


class WorkerTable(msgspec.Struct, kw_only=True):
    """One [[worker]]."""

    engine: Text
    name: Text | None = None
    url: Text | None = None
    advertise_url: Text | None = None
    model: Text | None = None
    events: Text | None = None
    replay: Text | None = None
    bind: bool = False
    topic: str = ""
    ranks: Annotated[int, Meta(ge=1, le=1024)] = 1
    role: Literal["aggregated", "prefill", "decode"] = "aggregated"
    instance_id: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    options: dict[str, Any] = {}


class _File(msgspec.Struct, kw_only=True):
    bus: Text = bus.DEFAULT_ADDRESS
    heartbeat: Annotated[float, Meta(ge=0.001, le=60)] = 1.0
    worker: list[dict[str, Any]] = []


@dataclass(frozen=True)
class InstanceConfig:
    """One engine, which has a worker for each rank."""

    name: str
    engine: Engine[Any]
    options: msgspec.Struct
    model: str | None = None
    url: str | None = None
    advertised_url: str | None = None
    sources: tuple[Source, ...] = ()  # none if they are to be discovered
    role: str = "aggregated"
    instance_id: int | None = None


@dataclass(frozen=True)
class BridgeConfig:
    bus: str
    instances: tuple[InstanceConfig, ...]
    heartbeat: float = 1.0
    secret: bytes = b""


def load(path: Path | None, arguments: Iterable[str] = (), address: str | None = None) -> BridgeConfig:
    """Join a file's workers with those given as ENGINE=URL. `address` overrides the file's bus."""
    file = settings.convert(settings.read_toml(path), _File, str(path)) if path else _File()
    tables = [(f"{path}: worker {number}", table) for number, table in enumerate(file.worker, 1)]
    tables += [(f"argument {number}", _from_argument(text)) for number, text in enumerate(arguments, 1)]
    if not tables:
        remedy = (
            "add a [[worker]] table with `engine` and `url`" if path else "give ENGINE=URL or --config FILE"
        )
        raise KvbusError(f"{f'{path}: ' if path else ''}there are no workers; {remedy}")
    instances = {where: instance_config(table, where) for where, table in tables}
    _check_distinct(instances)
    where = "--bus" if address else f"{path}: `bus`"
    return BridgeConfig(
        _checked(bus.parse_address, address or file.bus, where), (*instances.values(),), file.heartbeat
    )


def instance_config(raw: Mapping[str, Any], where: str) -> InstanceConfig:
    worded = {key: str(value).lower() for key, value in raw.items() if key.lower() == "role"}
    table = settings.convert({**raw, **worded}, WorkerTable, where)
    try:
        engine = installed().engine(table.engine)
    except KvbusError as error:
        raise KvbusError(f"{where}: `engine`: {error}") from None
    if not table.url and not (table.model and table.events):
        missing = "`url`" if not (table.model or table.events) else "`events`" if table.model else "`model`"
        raise KvbusError(f"{where}: {missing} is missing; give the engine's `url`, or `model` and `events`")

    url = table.url and _checked(addresses.http_url, table.url, f"{where}: `url`").removesuffix("/v1")
    advertised = table.advertise_url and _checked(
        addresses.http_url, table.advertise_url, f"{where}: `advertise_url`"
    )
    advertised = advertised or url
    sources = _sources(table, where)
    options = settings.convert(table.options, engine.options, f"{where}: options")
    try:
        options = engine.reload(options)
    except KvbusError as error:
        raise KvbusError(f"{where}: options: {error}") from None
    return InstanceConfig(
        name=table.name or addresses.host_and_port(advertised or sources[0].events),
        engine=engine,
        options=options,
        model=table.model,
        url=url,
        advertised_url=advertised and addresses.without_login(advertised),
        sources=sources,
        role=table.role,
        instance_id=table.instance_id,
    )


def _from_argument(text: str) -> dict[str, str]:
    engine, equals, url = text.partition("=")
    if not (engine and equals and url):
        raise KvbusError(
            f"{addresses.without_login(text)!r} is not ENGINE=URL; `kvbus plugins` lists the engines"
        )
    return {"engine": engine, "url": url}


def _sources(table: WorkerTable, where: str) -> tuple[Source, ...]:
    events = table.events
    if not events or events.lower().startswith("http"):
        defaults = WorkerTable(engine=table.engine)
        for key in ("replay", "bind", "topic", "ranks"):
            if getattr(table, key) != getattr(defaults, key):
                raise KvbusError(f"{where}: `{key}` goes with a ZMQ `events` endpoint; add one, or remove it")
        return (PollSource(_checked(addresses.http_url, events, f"{where}: `events`")),) if events else ()

    def endpoint(key: str, given: str, rank: int) -> str:
        found = _checked(
            lambda a: addresses.offset_port(addresses.zmq_endpoint(a), rank), given, f"{where}: `{key}`"
        )
        if addresses.is_wildcard(found) and not (table.bind and key == "events"):
            raise KvbusError(f"{where}: `{key}` has a wildcard host; give the engine's own host")
        return found

    return tuple(
        ZmqSource(
            events=endpoint("events", events, rank),
            replay=table.replay and endpoint("replay", table.replay, rank),
            bind=table.bind,
            topic=table.topic,
            rank=rank,
        )
        for rank in range(table.ranks)
    )


def _checked(parse: Callable[[str], str], text: str, where: str) -> str:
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
        for source in instance.sources:
            zmq = source if isinstance(source, ZmqSource) else ZmqSource(source.events)
            for endpoint in filter(None, (zmq.events, zmq.replay)):
                if (endpoint, zmq.topic) in endpoints:
                    raise KvbusError(
                        f"{where}: {addresses.without_login(endpoint)} is used twice; give each `events` and "
                        "`replay` its own port, and mind that rank n adds n to both"
                    )
                endpoints.add((endpoint, zmq.topic))
