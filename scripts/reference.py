"""Writes the reference for commands, settings and metrics from the code: python -m scripts.reference FOLDER

The descriptions are the help texts of flags and metrics, and the `Attributes` in the docstrings of settings.
"""

# ruff: noqa: SLF001

import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import typer

import kvbus
from harness.ports import free_endpoint
from kvbus.bridge import config
from kvbus.bridge.metrics import BridgeMetrics
from kvbus.cli import app
from kvbus.plugin.registry import installed
from kvbus.replay import spec
from kvbus.replay.config import _SpecFile
from kvbus.replay.scaling import Planner
from kvbus.router.core import CoreSettings, RouterCore
from kvbus.router.picker.picking import Picker
from kvbus.router.server import keys_file
from kvbus.selection import Selector, Settings
from kvbus.selection.policy import Baseline, Kv
from kvbus.sim.spec import EngineSpec, Timing

_NOTICE = "`make generate` writes this page from the code."
_SETTINGS = {
    "The bridge's config file": config._TopLevel,
    "`[[worker]]`": config.WorkerTable,
    "`[access]`": kvbus.Access,
    **{f"Options for `{name}`": installed().added[name].options for name in ("vllm", "sglang", "trtllm")},
    "Selection and the queue": Settings,
    "The `kv` policy": Kv,
    "The `baseline` policy": Baseline,
    "A replay's spec": _SpecFile,
    "Replay: `[traffic]`": spec.Traffic,
    "Replay: `[engine]`": EngineSpec,
    "Replay: `[timing]`": Timing,
    "Replay: `[[layout]]`": spec.Placement,
    "Replay: `[routers]`": spec.Routers,
    "Replay: `[transfer]`": spec.Transfer,
    "Replay: `[scaling]`": spec.Scaling,
    "Replay: `[scaler.planner]`": Planner,
    "Replay: `[faults]`": spec.Faults,
    "Replay: `[sla]`": spec.Sla,
}


def pages() -> dict[str, str]:
    sections = {"Commands": _commands(), "Settings": _settings(), "Metrics": _metrics()}
    return {
        f"{title.lower()}.md": "\n\n".join([f"# {title}", _NOTICE, *parts]) + "\n"
        for title, parts in sections.items()
    }


def _commands() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        about, _, example = inspect.cleandoc(command.help).partition("\n\nExample: ")
        yield from (f"## `kvbus {name}`", about, f"For example, `{example}`.")
        if command.params:
            yield _table(("argument or flag", "default", "meaning"), map(_flag, command.params))


def _flag(param: Any) -> tuple[str, str, str]:
    if param.param_type_name == "option":
        usage = f"{param.opts[0]} {'' if param.is_flag else param.metavar or 'VALUE'}".strip()
    else:
        usage = param.metavar or param.name.upper()
    default = "" if param.default is None or param.default is False else f"`{param.default}`"
    return f"`{usage}`", default, param.help


def _settings() -> Iterator[str]:
    for title, kind in _SETTINGS.items():
        meanings = _attributes(kind)
        rows = [
            (f"`{field.name}`", _default(field), _with_choices(meanings.get(field.name, ""), field.type))
            for field in msgspec.inspect.type_info(kind).fields
        ]
        yield from (f"## {title}", _table(("key", "default", "meaning"), rows))
    meanings = _attributes(keys_file)
    yield "## The keys file"
    yield inspect.cleandoc(keys_file.__doc__ or "").split("\n\n")[1]
    yield _table(
        ("setting", "meaning"), [(f"`{name}`", meanings.get(name, "")) for name in keys_file._SETTINGS]
    )


def _attributes(documented: object) -> dict[str, str]:
    section = inspect.cleandoc(documented.__doc__ or "").partition("Attributes:\n")[2].partition("\n\n")[0]
    return dict(re.findall(r"^    (\w+): (.*)", section.replace("\n        ", " "), re.MULTILINE))


def _default(field: msgspec.inspect.Field) -> str:
    if field.required:
        return "required"
    return "" if field.default in (None, msgspec.NODEFAULT, (), "") else f"`{json.dumps(field.default)}`"


def _with_choices(meaning: str, kind: msgspec.inspect.Type) -> str:
    values = [value for each in getattr(kind, "types", [kind]) for value in getattr(each, "values", ())]
    listed = ", ".join(f"`{value}`" for value in values)
    return f"{meaning} Its values are {listed}." if meaning and values else meaning


def _metrics() -> Iterator[str]:
    with kvbus.connect(free_endpoint()) as index:
        core = RouterCore(index, CoreSettings(selector=Selector(), tokenize_timeout=1))
        # A picker adds its own metric to the core's.
        Picker(core, client_routes=(), cors=None, fallbacks=0, bodies=None, max_body=0)
        collectors = {
            "Routers and pickers": list(core.metrics.registry._collector_to_names),
            "The bridge": [BridgeMetrics({}, {})],
        }
        for title, group in collectors.items():
            rows = sorted(row for collector in group for row in _families(collector))
            yield from (f"## {title}", _table(("metric", "type", "labels", "meaning"), rows))


def _families(collector: Any) -> Iterator[tuple[str, ...]]:
    for family in collector.collect():
        if family.name.startswith("kvbus_"):
            name = family.name + "_total" * (family.type == "counter")
            # A family with no sample does not say what its labels are.
            labels = getattr(family, "_labelnames", None) or getattr(collector, "_labelnames", ())
            yield f"`{name}`", family.type, ", ".join(f"`{label}`" for label in labels), family.documentation


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(columns)} |", "|" + "---|" * len(columns)]
    for row in rows:
        if not row[-1]:
            raise ValueError(f"{row[0]} has no description; give it a help text, or a line under Attributes")
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    for file_name, text in pages().items():
        Path(sys.argv[1], file_name).write_text(text)
