"""The `kvbus` command."""

import pkgutil
import sys
from importlib import import_module

import typer

from kvbus.cli import commands
from kvbus.errors import KvbusError

app = typer.Typer(
    help="One canonical stream of KV cache hashes from any LLM engine, and an index for routers.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, and so tokens and salts
    rich_markup_mode=None,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.command(module.name)(import_module(f"{commands.__name__}.{module.name}").run)


def main() -> None:
    try:
        app(prog_name="kvbus")
    except KvbusError as error:
        print(f"kvbus: {error}", file=sys.stderr)
        sys.exit(2)
