"""The `kvbus` command."""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from kvbus.base.errors import KvbusError
from kvbus.cli import commands

app = typer.Typer(
    help="One canonical stream of KV cache hashes from any LLM engine, and an index for routers.",
    epilog="Each command has its own --help. A flag can also come from KVBUS_COMMAND_FLAG or KVBUS_FLAG.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, and so tokens and salts
    rich_markup_mode=None,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.command(module.name)(import_module(f"{commands.__name__}.{module.name}").run)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"kvbus {version('kvbus')}")
        raise typer.Exit


@app.callback()
def _before(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _take_flags_from_environment(group: Any) -> None:
    for name, command in group.commands.items():
        for option in (param for param in command.params if param.param_type_name == "option"):
            option.envvar = next(filter(_is_given, _variables(name, option.opts[0].removeprefix("--"))), None)
            option.show_envvar = True  # so that an error names it


def _variables(command: str, flag: str) -> list[str]:
    """The environment variables that can give a flag, the most specific first."""
    # The simulator must not take a real fleet's settings. And a router that took KVBUS_CONFIG would run a
    # second bridge for the engines of the first. KVBUS_CHECKPOINT is that first bridge's folder too.
    # Nor must KVBUS_BUS turn every report into an audit, or KVBUS_PORT give the demo a real router's port.
    own_only = command in ("replay", "report", "demo") or (
        command in ("router", "picker") and flag in ("config", "checkpoint", "trace")
    )
    names = [f"{command}_{flag}"] if own_only else [f"{command}_{flag}", flag]
    return [f"KVBUS_{name}".upper().replace("-", "_") for name in names]


def _is_given(variable: str) -> bool:
    """Kubernetes sets KVBUS_ROUTER_PORT=tcp://... in every pod beside a service named kvbus-router."""
    value = os.environ.get(variable, "")
    return bool(value) and not (variable.endswith("_PORT") and "://" in value)


def _with_variable_named(error: KvbusError, group: Any) -> KvbusError:
    """If the error starts with a flag whose value came from the environment, name the variable instead."""
    flag, _, rest = str(error).partition(" ")
    command = group.commands.get(sys.argv[1])
    if command and not any(argument.partition("=")[0] == flag for argument in sys.argv):
        for option in command.params:
            if flag in option.opts and option.envvar:
                return KvbusError(f"{option.envvar} {rest}")
    return error


def main() -> None:
    group = typer.main.get_command(app)
    _take_flags_from_environment(group)
    try:
        group(prog_name="kvbus")
    except KvbusError as error:
        from kvbus.cli.process import complain

        complain(_with_variable_named(error, group))
        sys.exit(2)
