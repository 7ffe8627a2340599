"""What every command has: help, flags from the environment, and completion."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from harness.processes import kvbus
from kvbus.cli import app, commands

COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]
HEAVY = {
    "aiohttp",
    "matplotlib",
    "nats",
    "numpy",
    "pluggy",
    "prometheus_client",
    "rich",
    "transformers",
    "uvloop",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"Example: kvbus {command}" in CliRunner().invoke(app, [command, "--help"]).stdout


@pytest.mark.parametrize("words", [["--help"], ["doctor", "--help"]])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "kvbus", *words]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {
        *HEAVY,
        "zmq",
        "asyncio",
        "msgspec",
        "kvbus.bridge",
        "kvbus.plugin",
        "kvbus.replay",
        "kvbus.router",
    }


def test_version_prints_that_of_the_package():
    assert kvbus("--version").stdout == f"kvbus {version('kvbus')}\n"


def test_a_flag_beats_the_commands_variable_which_beats_the_general_one():
    def sizes(*flags, **variables):
        env = os.environ | {"KVBUS_MODEL": "m", "KVBUS_JSON": "1", "KVBUS_VERSION": "1"} | variables
        return json.loads(kvbus("hash", *flags, 1, 2, 3, 4, env=env).stdout)["tokens"]

    assert sizes(KVBUS_BLOCK_SIZE="4") == [4]
    assert sizes(KVBUS_BLOCK_SIZE="4", KVBUS_HASH_BLOCK_SIZE="3") == [3]
    assert sizes("--block-size", 2, KVBUS_HASH_BLOCK_SIZE="3") == [2, 4]


def test_a_bad_variable_is_named():
    done = kvbus("hash", "--model", "m", 1, env=os.environ | {"KVBUS_BLOCK_SIZE": "many"})
    assert (done.returncode, "KVBUS_BLOCK_SIZE" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("command", "takes_it"), [("bridge", True), ("router", False), ("picker", False), ("replay", False)]
)
def test_the_bridges_config_is_not_every_commands(command, takes_it):
    def taken(variable):
        return variable in kvbus(command, "--help", env=os.environ | {variable: "kvbus.toml"}).stdout

    assert (taken("KVBUS_CONFIG"), taken(f"KVBUS_{command.upper()}_CONFIG")) == (takes_it, True)


def test_the_shell_can_complete_a_flag():
    asking = {"_KVBUS_COMPLETE": "complete_bash", "COMP_WORDS": "kvbus doctor --pr", "COMP_CWORD": "2"}
    assert kvbus(env=os.environ | asking).stdout.split() == ["--probe"]
