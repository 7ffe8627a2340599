"""The names, flags and options that a release's docs show are all still there."""

import pkgutil
import tomllib
from importlib.metadata import entry_points

import pytest
import typer

from compatibility import RELEASES
from kvbus.cli import app
from kvbus.selection import policies

DOCUMENTED = tomllib.loads((RELEASES / "455d372/documented.toml").read_text())


@pytest.mark.parametrize("owner", DOCUMENTED["names"])
def test_a_module_or_class_has_its_documented_names(owner):
    found = pkgutil.resolve_name(owner)
    declared = getattr(found, "__annotations__", {})
    assert [
        name for name in DOCUMENTED["names"][owner].split() if not (hasattr(found, name) or name in declared)
    ] == []


@pytest.mark.parametrize("command", DOCUMENTED["flags"])
def test_a_command_has_its_documented_flags(command):
    found = typer.main.get_command(app)
    for word in command.split()[1:]:
        found = found.commands[word]
    assert {flag for each in found.params for flag in each.opts} >= set(DOCUMENTED["flags"][command].split())


@pytest.mark.parametrize("owner", DOCUMENTED["options"])
def test_an_engine_or_policy_has_its_documented_options(owner):
    known = {f"policy {name}": policy for name, policy in policies().items()}
    known |= {
        f"engine {each.name}": each.load().kvbus_engine().options for each in entry_points(group="kvbus")
    }
    assert set(known[owner].__struct_fields__) >= set(DOCUMENTED["options"][owner].split())
