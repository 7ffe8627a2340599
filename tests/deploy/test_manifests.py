"""Each manifest's kvbus command runs, on loopback against stand-ins, and answers that manifest's probes."""

import configparser
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError

import pytest
import yaml

import kvbus
from harness.client import fetch
from harness.nats import NatsServer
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
    variables: dict[str, str]  # with ${NAME} for each secret


def in_pod(name, kind, containers="containers"):
    objects = kubernetes(name)
    [container] = objects[kind]["spec"]["template"]["spec"][containers]
    values = {each["name"]: each.get("value") for each in container["env"]}
    config = values.get("CONFIG") or objects.get("ConfigMap", {}).get("data", {}).get("kvbus.toml", "")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    command = container.get("command", ["kvbus"]) + container["args"]
    secrets = {
        each["name"]: f"${{{each['name']}}}" for each in container["env"] if "secretKeyRef" in str(each)
    }
    return Program(command, config, [(ports[probe["port"]], probe["path"]) for probe in probes], secrets)


def in_compose(name, config=""):
    probes = [(int(published.split(":")[-1]), "/health") for published in COMPOSE[name]["ports"]]
    return Program(["kvbus", *COMPOSE[name]["command"]], config, probes, COMPOSE[name]["environment"])


def in_systemd():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd/kvbus-bridge.service")
    command = (
        unit["Service"]["ExecStart"].replace("/opt/kvbus/bin/", "").replace("${CREDENTIALS_DIRECTORY}", ".")
    )
    return Program(shlex.split(command), CONFIG, [(7610, "/health")], {})


PROGRAMS = {
    "sidecar": in_pod("sidecar", "Deployment", "initContainers"),
    "central": in_pod("central", "StatefulSet"),
    "router": in_pod("router", "Deployment"),
    "compose bridge": in_compose("bridge", CONFIG),
    "compose router": in_compose("router"),
    "systemd": in_systemd(),
}


def status(url, headers=None):
    try:
        fetch(url, headers=headers)
    except HTTPError as refusal:
        return refusal.code
    except OSError:
        return None
    return 200


def make_secrets(folder):
    """Run the script for Compose. Return its variables, and the clients' key."""
    subprocess.run([shutil.copy(DEPLOY / "compose-secrets.sh", folder)], check=True)
    variables = dict(line.split("=") for line in (folder / ".env").read_text().splitlines())
    return variables, (folder / "secrets/router/api-keys").read_text().strip()


def filled(variables, secrets):
    return {
        name: re.sub(r"\$\{(\w+)[^}]*\}", lambda found: secrets[found[1]], value)
        for name, value in variables.items()
    }


def test_the_secrets_for_compose_are_private_and_are_kept(tmp_path):
    (tmp_path / ".env").write_text("KVBUS_SECRET=earlier")
    secrets, key = make_secrets(tmp_path)
    assert secrets["KVBUS_SECRET"] == "earlier"
    assert len({key, *secrets.values()}) == 6
    assert make_secrets(tmp_path) == (secrets, key)
    assert (tmp_path / "secrets").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_and_answers_its_probes(name, tmp_path, processes, bus, nats_program, monkeypatch):
    program, ports = PROGRAMS[name], {7610: free_ports(1), 8090: free_ports(1)}
    workers = tomllib.loads(program.config).get("worker", [])
    secrets, key = make_secrets(tmp_path)
    secret = secrets["KVBUS_SECRET"]
    variables = filled(program.variables, secrets)
    buses = {"bridge": bus, "operator": bus}
    with ExitStack() as stack:
        urls = {table["url"]: stack.enter_context(engine_url(table["engine"])) for table in workers}
        if name.startswith("compose"):
            for variable, password in filled(COMPOSE["nats"]["environment"], secrets).items():
                monkeypatch.setenv(variable, password)
            nats = stack.enter_context(NatsServer(nats_program, "-c", DEPLOY / "nats/permissions.conf"))
            for service in ("bridge", "router", "operator"):
                address = filled(COMPOSE[service]["environment"], secrets)["KVBUS_BUS"]
                buses[service] = address.replace("nats:4222", f"127.0.0.1:{nats.port}")

        def local(text):
            text = re.sub(r"tcp://[\w.-]+:7600", bus, text)
            text = re.sub(r"/etc/.*/api-keys", "secrets/router/api-keys", text).replace("/etc/kvbus/", "")
            text = re.sub(r"(?<!\d)(7610|8090)$", lambda found: str(ports[int(found[0])]), text)
            text = re.sub(r'(?<=\burl = ")[^"]+', lambda found: urls[found[0]], text)
            return text.replace("0.0.0.0", "127.0.0.1").replace("$(POD_IP)", "127.0.0.9")

        if name != "sidecar":  # which writes its own
            (tmp_path / "kvbus.toml").write_text(local(program.config))
        if not workers:
            url = stack.enter_context(engine_url("vllm"))
            table = {"engine": "vllm", "url": url}
            processes.bridge(buses["bridge"], table, heartbeat=1, env={"KVBUS_SECRET": secret})
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        env = variables | {
            "PATH": path,
            "KVBUS_BUS": buses.get(name.split()[-1], bus),
            "XDG_STATE_HOME": str(tmp_path),
            "CONFIG": local(program.config),
        }
        if name == "systemd":  # its secret is a file
            (tmp_path / "secret").write_text(secret)
        process = stack.enter_context(subprocess.Popen(map(local, program.command), cwd=tmp_path, env=env))
        stack.callback(process.kill)

        for port, route in program.probes:
            until(lambda url=f"http://127.0.0.1:{ports[port]}{route}": status(url) == 200, route)
        with kvbus.connect(buses["operator"], secret=secret) as index:
            until(lambda: [each.state for each in index.workers().values()] == ["live"] * (len(workers) or 1))
            if name == "sidecar":
                assert [each.url for each in index.workers().values()] == ["http://127.0.0.9:8000"]
        if name.endswith("router"):
            url = f"http://127.0.0.1:{ports[8090]}"
            client, operator = {"X-Api-Key": key}, {"X-Kvbus-Token": secrets["KVBUS_ROUTER_TOKEN"]}
            until(lambda: status(f"{url}/v1/models", client) == 200)
            assert status(f"{url}/v1/models") == 401
            assert [status(f"{url}/workers", headers) for headers in (client, operator)] == [401, 200]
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
