"""The `kvbus` command. Each subcommand has a module, which imports what is slow only when it runs."""

import sys

import typer

from kvbus.cli import bridge, demo, hash, plugins, verify
from kvbus.errors import KvbusError

app = typer.Typer(
    help="One canonical stream of KV cache hashes from any LLM engine, and an index for routers.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, and so tokens and salts
    rich_markup_mode=None,
)
app.command("bridge")(bridge.run)
app.command("demo")(demo.run)
app.command("verify")(verify.run)
app.command("hash")(hash.run)
app.command("plugins")(plugins.run)


def main() -> None:
    try:
        app(prog_name="kvbus")
    except KvbusError as error:
        print(f"kvbus: {error}", file=sys.stderr)
        sys.exit(2)
