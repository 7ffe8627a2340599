"""The `kvbus` command."""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from kvbus.cli import commands
from kvbus.errors import KvbusError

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
            flag = option.opts[0].removeprefix("--")
            variables = [f"KVBUS_{words}".upper().replace("-", "_") for words in (f"{name}_{flag}", flag)]
            option.envvar = [variable for variable in variables if not _is_service_link(variable)]
            option.show_envvar = False


def _is_service_link(variable: str) -> bool:
    """Kubernetes sets KVBUS_ROUTER_PORT=tcp://... in every pod beside a service named kvbus-router."""
    return variable.endswith("_PORT") and "://" in os.environ.get(variable, "")


def main() -> None:
    group = typer.main.get_command(app)
    _take_flags_from_environment(group)
    try:
        group(prog_name="kvbus")
    except KvbusError as error:
        from kvbus.cli.process import complain

        complain(error)
        sys.exit(2)
