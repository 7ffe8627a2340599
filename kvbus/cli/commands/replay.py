"""`kvbus replay`: turns its flags into a spec, runs the simulator, and writes the results."""

import gc
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvbus.base.errors import KvbusError

if TYPE_CHECKING:
    from kvbus.replay.runner import PolicyResult
    from kvbus.replay.spec import Spec

Number = int | None
Real = float | None


def run(
    trace: Annotated[
        str | None,
        Argument(help="A trace, plain or gzipped, or a folder of them. Default: a built-in workload."),
    ] = None,
    config: Annotated[Path | None, Option(help="The run as a TOML file. Flags override it.")] = None,
    policy: Annotated[
        list[str] | None,
        Option(help="round_robin, least_loaded, baseline, kv or a plugin's; several with commas."),
    ] = None,
    seed: Annotated[Number, Option(help="Default: a random one, which is reported.")] = None,
    topology: Annotated[str | None, Option(help="aggregated or disaggregated.")] = None,
    workers: Annotated[Number, Option(help="Aggregated workers, counting each rank. Default: 8.")] = None,
    prefill_workers: Annotated[Number, Option(help="For a disaggregated fleet.")] = None,
    decode_workers: Annotated[Number, Option(help="For a disaggregated fleet.")] = None,
    ranks: Annotated[Number, Option(help="Data-parallel ranks in each engine. Default: 1.")] = None,
    routers: Annotated[Number, Option(help="Routers that share the requests. Default: 1.")] = None,
    block_size: Annotated[Number, Option(help="Tokens in a cache block. Default: 64.")] = None,
    blocks: Annotated[Number, Option(help="Cache blocks in each worker. Default: 16384.")] = None,
    trace_block_size: Annotated[
        Number, Option(help="Tokens for each hash id. Default: the format's.")
    ] = None,
    time_unit: Annotated[str | None, Option(help="Of timestamps: ms or s. Default: the format's.")] = None,
    wait_for_answers: Annotated[
        bool, Option("--wait-for-answers", help="A later turn is not sent before the answer to the last.")
    ] = False,
    reuse_output: Annotated[
        bool, Option("--reuse-output", help="A later turn's prompt holds the answer to the last.")
    ] = False,
    speedup: Annotated[Real, Option(help="Requests arrive this many times as fast.")] = None,
    concurrency: Annotated[Number, Option(help="The most requests in flight.")] = None,
    duration: Annotated[Real, Option(help="Stop after this many simulated seconds.")] = None,
    scaler: Annotated[str | None, Option(help="none, planner or a plugin's.")] = None,
    event_loss: Annotated[Real, Option(help="The fraction of event batches that are lost.")] = None,
    event_lag_ms: Annotated[Real, Option(help="How late the router hears of events.")] = None,
    restart_every: Annotated[Real, Option(help="Simulated seconds between restarts of an engine.")] = None,
    ignore_scopes: Annotated[
        bool, Option("--ignore-scopes", help="The router takes no notice of adapters and salts.")
    ] = False,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any key of the TOML file, such as sla.ttft_ms=500."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print an object for each policy.")] = False,
    records: Annotated[Path | None, Option(help="Write a JSON line for each request to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw latency and reuse over time in this picture.")] = None,
) -> None:
    """Simulate a fleet on a request trace, and compare routing policies: round_robin and kv by default.

    Example: kvbus replay trace.jsonl.gz --workers 8 --seed 11
    """
    from kvbus.cli.outputs import check_outputs
    from kvbus.replay import table

    flags: dict[str, Any] = {
        "trace": trace,
        "policies": policy or None,
        "seed": seed,
        "topology": topology,
        "workers": workers,
        "prefill_workers": prefill_workers,
        "decode_workers": decode_workers,
        "engine.ranks": ranks,
        "routers.count": routers,
        "engine.block_size": block_size,
        "engine.blocks": blocks,
        "traffic.trace_block_size": trace_block_size,
        "traffic.time_unit": time_unit,
        "traffic.wait_for_answers": wait_for_answers or None,
        "traffic.reuse_output": reuse_output or None,
        "traffic.speedup": speedup,
        "traffic.concurrency": concurrency,
        "traffic.duration_s": duration,
        "scaling.provider": scaler,
        "faults.event_loss": event_loss,
        "faults.event_lag_ms": event_lag_ms,
        "faults.restart_every_s": restart_every,
        "faults.ignore_scopes": ignore_scopes or None,
    }
    spec = read_spec(config, flags, settings or [])
    check_outputs([records, plot], [spec.trace, config])
    if plot:
        try:
            from kvbus.replay import plot as picture
        except ImportError:
            raise KvbusError("--plot needs matplotlib; in a kvbus checkout: pip install '.[plot]'") from None
        picture.check(plot)

    results = _replay(spec, bool(records or plot))
    summaries = {name: result.summary for name, result in results.items()}
    print(json.dumps(summaries, indent=2) if as_json else table.render(spec, summaries))
    try:
        if records:
            with records.open("w") as lines:
                for name, result in results.items():
                    lines.writelines(json.dumps({"policy": name, **row}) + "\n" for row in result.records)
        if plot:
            picture.draw(spec, results, plot)
    except OSError as error:
        raise KvbusError(
            f"cannot write {error.filename or 'a file'}: {error.strerror}; give another"
        ) from None


def read_spec(config: Path | None, flags: dict[str, Any], settings: list[str]) -> "Spec":
    """The run that a TOML file describes, with `flags` and then the KEY=VALUE `settings` laid over it."""
    from kvbus.base.settings import read_toml
    from kvbus.replay.config import make_spec, overlay

    flags = dict(flags)
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise KvbusError(f"--set {setting}: has no value; write it as KEY=VALUE")
        flags[key] = value.strip()
    file = overlay(read_toml(config), {}) if config else {}
    if config and isinstance(file.get("trace"), str):
        file["trace"] = str(config.parent / file["trace"])
    given = {key: value for key, value in flags.items() if value is not None}
    return make_spec(overlay(file, given), str(config or "replay"))


def _replay(spec: "Spec", records: bool) -> "dict[str, PolicyResult]":
    from rich.console import Console
    from rich.progress import Progress

    from kvbus.replay.runner import replay

    gc.set_threshold(100_000)  # collect rarely: a run makes many objects, and almost no reference cycles
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        tasks = {name: bar.add_task(f"Simulating {name}", total=None) for name in spec.policies}

        def show(policy: str, total: int, ended: int) -> None:
            bar.update(tasks[policy], total=total, completed=ended)

        return replay(
            spec, show, records=records, warn=lambda doubt: print(f"kvbus: {doubt}", file=sys.stderr)
        )
