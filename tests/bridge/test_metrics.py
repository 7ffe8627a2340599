"""The bridge's routes and logs, and the dashboard and alerts that read them."""

import json
import re
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.client import fetch
from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus
from harness.waiting import listening, until
from kvbus.base.errors import KvbusError
from kvbus.bridge.config import load
from support import vllm
from support.doctoring import StandIn

DEPLOY = Path(__file__).parents[2] / "deploy"


def get(port, path):
    until(lambda: listening(port))
    with urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics"))
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_the_metrics_and_the_json_logs_describe_each_worker(processes):
    port, name = free_ports(), 'w"\n'
    with StandIn() as engine, StandIn(events=False) as off:
        engine.zmq.publish(vllm.batch(vllm.stored([1, 2], vllm.A + vllm.B)), lose=True)
        tables = {"name": name, "engine": "vllm", "url": engine.url}, {"engine": "vllm", "url": off.url}
        env = {"KVBUS_LOG_FORMAT": "JSON"}
        bridge = processes.bridge(free_endpoint(), *tables, metrics=port, heartbeat=0.1, env=env)
        until(lambda: scrape(port).get(("kvbus_bridge_worker_accuracy", "exact", name)))
        figures = scrape(port)
        assert json.loads(get(port, "/health")) == {"status": "ok"}
        until(lambda: readiness(port) == (200, "ok"))
    assert figures["kvbus_bridge_blocks", "gpu", name] == 2
    assert figures["kvbus_bridge_batches_total", name] == 1
    assert (figures["kvbus_bridge_engine_up", name], figures["kvbus_bridge_engine_up", off.name]) == (1, 0)
    bridge.terminate()
    bridge.wait()
    lines = [json.loads(line) for line in bridge.log.splitlines()]
    assert any(line["level"] == "warning" and "no KV events" in line["message"] for line in lines)


def test_the_port_changes_nothing_and_shows_no_login_or_prompt(processes):
    port = free_ports()
    with StandIn() as engine:
        engine.zmq.publish(vllm.batch(vllm.stored([1], vllm.A, extra_keys=[["hunter2"]])), lose=True)
        table = {"engine": "vllm", "url": engine.url.replace("//", "//me:hunter2@")}
        processes.bridge(free_endpoint(), table, metrics=port, env={"KVBUS_SECRET": "hunter2"})
        until(lambda: scrape(port).get(("kvbus_bridge_batches_total", engine.name)))
    for path in ("/metrics", "/health", "/ready"):
        url = f"http://127.0.0.1:{port}{path}"
        until(lambda: readiness(port) == (200, "ok"))
        reply = fetch(url, headers={"Origin": "https://page.example"})
        assert "hunter2" not in reply.raw
        assert "Access-Control-Allow-Origin" not in reply.headers
        with pytest.raises(HTTPError, match="405"):
            fetch(url, {})


def readiness(port):
    try:
        return 200, json.loads(get(port, "/ready"))["status"]
    except HTTPError as refusal:
        with refusal:
            return refusal.code, json.load(refusal)["status"]


def test_a_bridge_without_its_nats_is_healthy_but_not_ready(processes, nats):
    port = free_ports()
    with StandIn() as engine:
        processes.start("bridge", engine.argument, "--bus", nats.address, "--metrics", port)
        until(lambda: readiness(port) == (200, "ok"))
        nats.stop()
        until(lambda: readiness(port) == (503, "no_bus"))
        assert json.loads(get(port, "/health")) == {"status": "ok"}
        nats.start()
        until(lambda: readiness(port) == (200, "ok"))


def test_a_taken_port_is_one_json_line():
    with StandIn() as engine:
        flags = "--bus", free_endpoint(), "--metrics", engine.name, "--log-format", "json"
        done = kvbus("bridge", engine.argument, *flags)
    assert done.returncode == 2
    assert "give another --metrics" in json.loads(done.stderr.splitlines()[-1])["message"]


def test_routes_are_off_or_on_loopback_unless_asked():
    def where(given):
        return load(None, ["vllm=http://127.0.0.1:1"], metrics=given).metrics

    assert [where(given) for given in (None, "7610", "0.0.0.0:7610", "[::]:7610")] == [
        None,
        *((host, 7610) for host in ("127.0.0.1", "0.0.0.0", "::")),
    ]
    with pytest.raises(KvbusError, match="is not PORT or HOST:PORT"):
        where("99999")


def test_every_metric_in_the_dashboard_and_alerts_exists(processes, bus):
    bridge, router = free_ports(), free_ports()
    with StandIn() as engine:
        processes.start("bridge", engine.argument, "--bus", bus, "--metrics", bridge)
        processes.start("router", "--bus", bus, "--port", router, env={"KVBUS_ROUTER_PORT": "tcp://x:1"})
        served = set(re.findall(r"^# TYPE (\w+)", get(bridge, "/metrics") + get(router, "/metrics"), re.M))
    for path in ("grafana/kvbus.json", "prometheus/alerts.yml", "keda/scaled-object.yaml"):
        named = set(re.findall(r"kvbus_\w+", (DEPLOY / path).read_text()))
        assert named
        assert named <= served
