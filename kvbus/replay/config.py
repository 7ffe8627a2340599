"""Builds one validated `Spec` from a TOML file and command-line flags."""

import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.base.settings import convert, suggest
from kvbus.replay import formats, layout, recorded, scaling, spec
from kvbus.replay.spec import Spec
from kvbus.selection import Policy, Settings, make_policy
from kvbus.sim.spec import EngineSpec, Timing, Workers

TomlTable = dict[str, Any]
_NOT_SIMULATED = (
    *("cpu_credit", "disk_credit", "remote_credit", "doubt_credit"),
    *("hash_tokens", "reservation_seconds", "unstreamed_tokens_per_second", "cache_tokens"),
)
_AGGREGATED_ONLY = (("kv", "hot_credit"), ("kv", "request_weight"), ("baseline", "request_weight"))


class _SpecFile(Struct):
    """The top level of the TOML file. Its tables are validated one by one, for clearer errors.

    Attributes:
        trace: The trace, as a path from this file's folder. By default, a built-in workload of chats is used.
        seed: The same seed gives the same output. By default, one is drawn and reported.
        policies: The policies to compare.
        topology: It follows from the pools that are given.
        workers: The workers of an aggregated fleet, 8 by default. Each rank counts as one.
        prefill_workers: The prefill workers of a disaggregated fleet.
        decode_workers: Its decode workers.
        layout: An optional table for each worker.
        policy: Each policy's options, as `[policy.NAME]`.
        scaler: The scaler's options, as `[scaler.NAME]`.
        selection: The settings of selection, except the credits, `hash_tokens`, `reservation_seconds`,
            `cache_tokens` and `unstreamed_tokens_per_second`.
        scaling: Which scaler runs.
        traffic: How the requests arrive.
        engine: The size of each engine.
        timing: The speed of each engine.
        transfer: The cost of a hand-off.
        faults: What goes wrong.
        sla: The limits for goodput.
        routers: How many routers there are.
    """

    trace: Annotated[str, Meta(min_length=1)] | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    policies: list[str] | str = "round_robin,kv"
    topology: Literal["aggregated", "disaggregated"] | None = None
    workers: Workers | None = None
    prefill_workers: Workers | None = None
    decode_workers: Workers | None = None
    layout: list[TomlTable] = []
    policy: dict[str, TomlTable] = {}
    scaler: dict[str, TomlTable] = {}
    selection: TomlTable = {}
    scaling: TomlTable = {}
    traffic: TomlTable = {}
    engine: TomlTable = {}
    timing: TomlTable = {}
    transfer: TomlTable = {}
    faults: TomlTable = {}
    sla: TomlTable = {}
    routers: TomlTable = {}


def overlay(table: Mapping[str, Any], settings: Mapping[str, Any]) -> TomlTable:
    """Return the table with its keys in lower case, and with these dotted keys set over it."""
    merged = _lowered(table)
    for dotted, value in settings.items():
        *path, key = dotted.strip().lower().split(".")
        inner = merged
        for step in path:
            if not isinstance(inner := inner.setdefault(step, {}), dict):
                raise KvbusError(f"`{dotted}`: `{step}` is not a table; set it directly")
        inner[key] = value
    return merged


def make_spec(table: Mapping[str, Any], where: str = "replay") -> Spec:
    """Validate a TOML table, or raise a KvbusError. `where` names the table's source in errors."""
    file = convert(_lowered(table), _SpecFile, where)
    if file.trace and (lines := formats.read_recorded(Path(file.trace))):
        given = _lowered(table)
        file = convert(overlay(given, recorded.fleet_settings(lines, given)), _SpecFile, where)
    engine = convert(file.engine, EngineSpec, f"{where}: [engine]")
    faults = convert(file.faults, spec.Faults, f"{where}: [faults]")
    bounds = convert(file.scaling, spec.Scaling, f"{where}: [scaling]")
    selection = convert(file.selection, Settings, f"{where}: [selection]")
    placements = [
        convert(placement, spec.Placement, f"{where}: [[layout]] {n}")
        for n, placement in enumerate(file.layout, 1)
    ]
    sizes = layout.pool_sizes(file.topology, file.workers, file.prefill_workers, file.decode_workers)
    made = Spec(
        trace=Path(file.trace) if file.trace else None,
        seed=secrets.randbelow(1_000_000) if file.seed is None else file.seed,
        policies=_policies(file),
        selection=replace(selection, hash_tokens=engine.block_size, reservation_seconds=float("inf")),
        pools=layout.arrange(sizes, engine, placements),
        scaler=_scaler(bounds.provider, file.scaler),
        scaling=bounds,
        traffic=convert(file.traffic, spec.Traffic, f"{where}: [traffic]"),
        engine=engine,
        timing=convert(file.timing, Timing, f"{where}: [timing]"),
        transfer=convert(file.transfer, spec.Transfer, f"{where}: [transfer]"),
        faults=faults,
        sla=convert(file.sla, spec.Sla, f"{where}: [sla]"),
        routers=convert(file.routers, spec.Routers, f"{where}: [routers]"),
    )
    _refuse_unused(file, made)
    for size in sizes.values() if made.scaler else ():
        if not bounds.min_workers <= size <= bounds.max_workers:
            raise KvbusError(
                f"a pool starts with {size} workers, outside `scaling.min_workers` to `scaling.max_workers` "
                f"({bounds.min_workers} to {bounds.max_workers}); widen them"
            )
    return made


def _lowered(table: Mapping[str, Any], levels: int = 3) -> TomlTable:
    """Put the first three levels of keys in lower case. Deeper keys are a plugin's own data."""
    lowered: TomlTable = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise KvbusError(f"`{key.lower()}` is given twice; keep one")
        if isinstance(value, str) and key.lower() in ("topology", "queue", "provider", "time_unit"):
            value = value.strip().lower()
        lowered[key.lower()] = (
            _lowered(value, levels - 1) if isinstance(value, dict) and levels > 1 else value
        )
    return lowered


def _policies(file: _SpecFile) -> dict[str, Policy]:
    listed = [file.policies] if isinstance(file.policies, str) else file.policies
    names = [name.strip().lower() for names in listed for name in names.split(",") if name.strip()]
    if not names:
        raise KvbusError("`policies` is empty; name one, such as `kv`")
    policies = {name: make_policy(name, file.policy.get(name)) for name in names}
    for name in sorted(file.policy.keys() - policies.keys()):
        make_policy(name)  # for an unknown name, this raises a more helpful error
        raise KvbusError(f"`policy.{name}` has settings, but is not chosen; add it to `policies`")
    return policies


def _scaler(name: str, options: dict[str, TomlTable]) -> scaling.Scaler | None:
    known = scaling.BUILT_IN | scaling.installed_scalers().added
    for one in (name, *options):
        if one != "none" and one not in known:
            raise KvbusError(f"unknown scaler `{one}`; {suggest(one, ['none', *known])}")
        if one != name:
            raise KvbusError(f"`scaler.{one}` has settings, but is not chosen; set `scaling.provider` to it")
    if name == "none" and options:
        raise KvbusError("`scaler.none` takes no settings; remove it")
    return None if name == "none" else convert(options.get(name, {}), known[name], f"scaler `{name}`")


def _refuse_unused(file: _SpecFile, made: Spec) -> None:
    """Raise a KvbusError for any setting that would have no effect, so that it cannot mislead."""

    def refuse(table: str, keys: Iterable[str], why: str) -> None:
        for key in keys:
            if key in getattr(file, table):
                raise KvbusError(f"`{table}.{key}` is not used {why}; remove it")

    refuse("selection", _NOT_SIMULATED, "by the simulator")
    if made.trace:
        refuse("traffic", ["requests"], "with a trace, only with the built-in workload")
    else:
        refuse("traffic", ["trace_block_size", "time_unit"], "without a trace")
    if "aggregated" in made.pools:
        refuse("transfer", file.transfer, "by the aggregated topology")
        refuse("selection", ["decode_tail_tokens"], "by the aggregated topology")
    else:
        why = "by the disaggregated topology"
        refuse("selection", ["hot_requests"], why)
        for name, key in _AGGREGATED_ONLY:
            if key in file.policy.get(name, ()):
                raise KvbusError(f"`policy.{name}.{key}` is not used {why}; remove it")
    if not made.scaler:
        refuse("scaling", [key for key in file.scaling if key != "provider"], "without a scaler")
    if made.routers.count == 1:
        refuse("routers", ["exchange", "exchange_lag_ms"], "by a single router")
    if not made.faults.restart_every_s:
        refuse("faults", ["restart_down_s"], "without `faults.restart_every_s`")
    if made.engine.ranks == 1:
        refuse("engine", ["addressable"], "by an engine of one rank")
    if made.selection.queue == "none":
        refuse("selection", ["queue_limit"], 'with `queue = "none"`')
    chosen = f"by the policies chosen ({', '.join(made.policies)})"
    if not any(policy.guesses for policy in made.policies.values()) and made.selection.guess_seconds:
        refuse("selection", ["guess_seconds"], chosen)
    if made.policies.keys() <= {"round_robin", "least_loaded", "baseline"}:
        refuse("selection", ["hot_requests"], chosen)
    if list(made.policies) == ["round_robin"]:
        refuse("selection", ["temperature"], chosen)
        if not made.selection.busy_prefill_tokens:
            refuse("selection", ["prefill_tokens_per_second"], chosen)
