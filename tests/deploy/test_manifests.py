"""Each manifest's kvbus command runs, on loopback against stand-ins, and answers that manifest's probes."""

import configparser
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import pytest
import yaml

import kvbus
from harness.ports import free_ports
from harness.waiting import until
from support.engine_urls import engine_url
from support.manual import ROOT

DEPLOY = ROOT / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
CONFIG = (DEPLOY / "config/kvbus.toml").read_text()


def kubernetes(name):
    objects = yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text())
    return {"Bus" if is_bus(each) else each["kind"]: each for each in objects}


def is_bus(item):
    return item["kind"] == "Service" and item["spec"].get("clusterIP") == "None"


class Program(NamedTuple):
    command: list[str]
    config: str
    probes: list[tuple[int, str]]


def in_pod(name, kind, containers="containers"):
    objects = kubernetes(name)
    [container] = objects[kind]["spec"]["template"]["spec"][containers]
    values = {each["name"]: each.get("value") for each in container["env"]}
    config = values.get("CONFIG") or objects.get("ConfigMap", {}).get("data", {}).get("kvbus.toml", "")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    command = container.get("command", ["kvbus"]) + container["args"]
    return Program(command, config, [(ports[probe["port"]], probe["path"]) for probe in probes])


def in_compose(name, config=""):
    probes = [(int(published.split(":")[-1]), "/health") for published in COMPOSE[name]["ports"]]
    return Program(["kvbus", *COMPOSE[name]["command"]], config, probes)


def in_systemd():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd/kvbus-bridge.service")
    command = (
        unit["Service"]["ExecStart"].replace("/opt/kvbus/bin/", "").replace("${CREDENTIALS_DIRECTORY}", ".")
    )
    return Program(shlex.split(command), CONFIG, [(7610, "/health")])


PROGRAMS = {
    "sidecar": in_pod("sidecar", "Deployment", "initContainers"),
    "central": in_pod("central", "StatefulSet"),
    "router": in_pod("router", "Deployment"),
    "compose bridge": in_compose("bridge", CONFIG),
    "compose router": in_compose("router"),
    "systemd": in_systemd(),
}


def answers(url):
    try:
        return urlopen(url).status == 200
    except OSError:
        return False


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_and_answers_its_probes(name, tmp_path, processes, bus):
    program, ports = PROGRAMS[name], {7610: free_ports(1), 8090: free_ports(1)}
    workers = tomllib.loads(program.config).get("worker", [])
    with ExitStack() as stack:
        urls = {table["url"]: stack.enter_context(engine_url(table["engine"])) for table in workers}

        def local(text):
            text = re.sub(r"tcp://[\w.-]+:7600", bus, text).replace("/etc/kvbus/", "")
            text = re.sub(r"(?<!\d)(7610|8090)$", lambda found: str(ports[int(found[0])]), text)
            text = re.sub(r'(?<=\burl = ")[^"]+', lambda found: urls[found[0]], text)
            return text.replace("0.0.0.0", "127.0.0.1").replace("$(POD_IP)", "127.0.0.9")

        if name != "sidecar":  # which writes its own
            (tmp_path / "kvbus.toml").write_text(local(program.config))
        if not workers:
            url = stack.enter_context(engine_url("vllm"))
            processes.bridge(bus, {"engine": "vllm", "url": url}, heartbeat=1, env={"KVBUS_SECRET": "s"})
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        env = {"PATH": path, "KVBUS_BUS": bus, "KVBUS_SECRET": "s", "CONFIG": local(program.config)}
        if name == "systemd":  # its secret is a file
            (tmp_path / "secret").write_text(env.pop("KVBUS_SECRET"))
        process = stack.enter_context(subprocess.Popen(map(local, program.command), cwd=tmp_path, env=env))
        stack.callback(process.kill)

        for port, route in program.probes:
            until(lambda url=f"http://127.0.0.1:{ports[port]}{route}": answers(url), route)
        with kvbus.connect(bus, secret=b"s") as index:
            until(lambda: [each.state for each in index.workers().values()] == ["live"] * (len(workers) or 1))
            if name == "sidecar":
                assert [each.url for each in index.workers().values()] == ["http://127.0.0.9:8000"]
        process.terminate()
        assert process.wait() == 0


def test_the_unit_does_not_run_where_systemd_has_no_credentials(tmp_path):
    command = [word.replace("=./", f"={tmp_path}/absent/") for word in PROGRAMS["systemd"].command]
    (tmp_path / "kvbus.toml").write_text("worker = []")
    command[command.index("--config") + 1] = "kvbus.toml"
    env = {"PATH": str(Path(sys.executable).parent)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100)
    assert (done.returncode, "`KVBUS_SECRET_FILE`: cannot read" in done.stderr) == (2, True)


def test_a_central_bridge_never_runs_twice():
    central = kubernetes("central")
    assert "Deployment" not in central
    assert central["StatefulSet"]["spec"]["replicas"] == 1
    assert COMPOSE["bridge"]["container_name"]
    assert "--config" not in COMPOSE["router"]["command"] + PROGRAMS["router"].command


def test_the_routers_name_for_the_bus_finds_every_bridge():
    bus = kubernetes("router")["Bus"]
    assert f"tcp://{bus['metadata']['name']}:7600" in PROGRAMS["router"].command
    for name, kind in (("sidecar", "Deployment"), ("central", "StatefulSet"), ("picker", "StatefulSet")):
        workload = kubernetes(name)[kind]
        assert bus["spec"]["selector"].items() <= workload["spec"]["template"]["metadata"]["labels"].items()
