"""Installs kvbus as users do, into empty environments outside the checkout. `make check-install` runs it."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from harness.ports import free_endpoint
from harness.processes import toml
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, B, batch, stored, worker

pytestmark = pytest.mark.timeout(3600)

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.name for path in ROOT.glob("plugins/*"))
CORE_WHEEL = list(ROOT.glob(f"dist/kvbus-*-cp3{sys.version_info.minor}-*.whl"))
GIT = f"git+file://localhost{ROOT}"  # older pips refuse a named requirement whose URL has no host
SOURCES = {
    "wheels": [*CORE_WHEEL, *(f"{path}[bridge]" for path in ROOT.glob("dist/kvbus_*.whl"))],
    "sdists": [
        *ROOT.glob("dist/kvbus-*.tar.gz"),
        *(f"{path}[bridge]" for path in ROOT.glob("dist/kvbus_*.tar.gz")),
    ],
    "git": [GIT, *(f"kvbus-{name}[bridge] @ {GIT}#subdirectory=plugins/{name}" for name in PLUGINS)],
}
TAPS = {
    "vllm": ("kvbus_vllm_tap.hooks", ["pyzmq", "msgspec"]),
    "sglang": ("kvbus_sglang.tap.serving.hooks", ["pyzmq", "msgspec", "numpy"]),
}

CONSUMER = """
import json, sys, time
import kvbus

with kvbus.connect(sys.argv[1]) as index:
    index.wait_ready(timeout=60)
    while not (found := index.match(json.loads(sys.argv[2]), model=sys.argv[3])):
        time.sleep(0.01)
    print(json.dumps(found))
"""


class Environment:
    def __init__(self, folder, packages):
        assert packages, "run `make dist` first"
        self.folder = folder
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        subprocess.run([*pip, "install", "--quiet", "--no-cache-dir", *packages], check=True, cwd=folder)

    def start(self, program, *arguments):
        command = [self.folder / "bin" / program, *arguments]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=self.folder, env={}, text=True, stdout=pipe, stderr=pipe)

    def run(self, *command, status=0):
        with self.start(*command) as process:
            try:
                output = "".join(process.communicate(timeout=600))
            finally:
                process.kill()
        assert process.returncode == status, output
        return output


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("core"), CORE_WHEEL)


def test_the_core_alone_says_which_plugin_to_install(core):
    assert "pip install './plugins/" in core.run("kvbus", "demo", status=2)
    for name in PLUGINS:
        said = core.run("kvbus", "bridge", f"{name}=http://127.0.0.1:1", status=2)
        assert f"pip install './plugins/{name}[bridge]'" in said


def test_the_core_alone_writes_the_page_with_its_charts(core):
    core.run("kvbus", "report", "--set", "traffic.requests=50", "--html", "page.html")
    assert "plotly.js v" in (core.folder / "page.html").read_text()


@pytest.mark.parametrize("source", SOURCES)
def test_the_demo_runs_and_a_bridge_feeds_a_consumer_that_has_only_the_core(source, core, tmp_path):
    full = Environment(tmp_path, SOURCES[source])
    shown = full.run("kvbus", "demo")
    assert all(f"\n{name} " in shown for name in PLUGINS), shown

    bus = free_endpoint()
    with ZmqEngine(history=[batch(stored([1, 2], A + B))]) as engine:
        (tmp_path / "kvbus.toml").write_text(toml({"bus": bus}, [worker(engine, replay=True)]))
        with full.start("kvbus", "bridge", "--config", "kvbus.toml") as bridge:
            try:
                found = core.run("python", "-c", CONSUMER, bus, json.dumps(A + B + END), MODEL)
            finally:
                bridge.terminate()
                log = bridge.communicate()
    assert (json.loads(found), bridge.returncode) == ({"w": 32}, 0), log


@pytest.mark.parametrize("name", TAPS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_tap_runs_where_there_is_no_kvbus(source, name, tmp_path):
    [plugin] = (str(each).replace("[bridge]", "") for each in SOURCES[source] if name in str(each))
    module, engines_own_packages = TAPS[name]
    engine = Environment(tmp_path, [plugin, *engines_own_packages])
    check = f"import importlib.util, {module}; assert not importlib.util.find_spec('kvbus')"
    engine.run("python", "-c", check)
