"""The picker's ports: TLS, health, draining, and what it says when it cannot start."""

import os
import signal
import socket
import ssl
from contextlib import ExitStack

import grpc
import pytest
from typer.testing import CliRunner

from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus
from harness.waiting import PATIENCE, until
from kvbus import KvbusError
from kvbus.cli import app
from kvbus.router.picker import certificate
from kvbus.router.picker.messages import PROCESSOR_SERVICE, Health, HealthCheckRequest, HealthCheckResponse
from support.picker import Picker, Stream
from support.rig import MODEL
from support.serving import Server

READINESS = ("readiness", "inference-extension", PROCESSOR_SERVICE, "")


def health(channel, method, service):
    kind = channel.unary_unary if method == "Check" else channel.unary_stream
    codecs = HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
    return kind(f"/grpc.health.v1.Health/{method}", *codecs)(
        HealthCheckRequest(service=service), timeout=PATIENCE
    )


def statuses(channel):
    return [health(channel, "Check", service).status for service in ("liveness", *READINESS)]


def served_certificate(picker):
    return ssl.get_server_certificate(("127.0.0.1", picker.port + 1), timeout=PATIENCE).encode()


def test_by_default_it_has_tls_gives_one_endpoint_and_drains_before_it_stops(processes):
    with ExitStack() as stack:
        engines = [Server(), Server()]
        for engine in engines:
            stack.callback(engine.stop)
        picker = Picker(
            processes, *(f"vllm={e.url}" for e in engines), "--unready", 0.3, "--grace", 100
        ).wait_for(2)
        trust = grpc.ssl_channel_credentials(served_certificate(picker))
        name = [("grpc.ssl_target_name_override", "kvbus-picker")]
        main = stack.enter_context(grpc.secure_channel(picker.address, trust, name))
        probes = stack.enter_context(grpc.insecure_channel(picker.health_address))
        until(lambda: statuses(main) == statuses(probes) == [Health.SERVING] * 5)
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health(probes, "Check", "other")
        watch = health(main, "Watch", PROCESSOR_SERVICE)
        assert next(watch).status == Health.SERVING

        with Stream(main, response_mode="FULL_DUPLEX_STREAMED") as asked:
            assert asked.post({"model": MODEL, "prompt": "hi"}).destination in [each.name for each in engines]
            picker.process.send_signal(signal.SIGTERM)
            assert [each.status for each in watch] == [Health.NOT_SERVING]  # it ends when the port closes
            assert statuses(probes) == [Health.SERVING, *[Health.NOT_SERVING] * 4]
            assert (asked.respond().part, picker.booked()) == ("response_headers", 1)
        assert picker.process.wait(PATIENCE) == 0


def test_with_no_bridge_yet_on_a_given_certificate_and_with_a_token(processes, tmp_path):
    pair = certificate.self_signed()
    (both := tmp_path / "both.pem").write_bytes(pair.key + pair.certificate)
    picker = Picker(
        processes, "--tls-cert", both, "--tenant-header", "X-Tenant", env={"KVBUS_ROUTER_TOKEN": "sesame"}
    )
    assert served_certificate(picker) == pair.certificate
    with grpc.insecure_channel(picker.health_address) as probes:
        assert health(probes, "Check", "liveness").status == Health.SERVING
    trust = grpc.ssl_channel_credentials(pair.certificate)
    with grpc.secure_channel(
        picker.address, trust, [("grpc.ssl_target_name_override", "kvbus-picker")]
    ) as main:
        # NGINX Gateway Fabric would discard the tenant's salt.
        assert Stream(main).post_as_nginx({"prompt": "hi"}, {"x-tenant": "a"}).status == 403
    assert [picker.get(path).status for path in ("/health", "/metrics", "/workers")] == [200, 401, 401]
    picker.headers = {"X-Kvbus-Token": "sesame"}
    assert (picker.workers(), picker.post("/drain").status) == ({}, 404)


def test_a_port_in_use_is_named():
    first = free_ports(3)
    with socket.create_server(("127.0.0.1", first), reuse_port=True):
        ports = "--port", first, "--health-port", first + 1, "--metrics-port", first + 2
        done = kvbus("picker", "--bus", free_endpoint(), *ports)
    assert (done.returncode, "in use" in done.stderr, "or --port" in done.stderr) == (2, True, True)


def test_if_its_bridges_port_is_in_use_the_remedy_names_the_picker():
    first = free_ports(6)
    bus = f"tcp://127.0.0.1:{first + 3}"
    with socket.create_server(("127.0.0.1", first + 3)):
        ports = "--port", first, "--health-port", first + 1, "--metrics-port", first + 2
        done = kvbus("picker", f"vllm=http://127.0.0.1:{first + 5}", "--bus", bus, *ports)
    assert (done.returncode, f"kvbus picker --bus {bus}" in done.stderr) == (2, True)


def test_without_the_extra_it_says_what_to_install(tmp_path):
    (tmp_path / "grpc.py").write_text("raise ModuleNotFoundError(name='grpc')")
    done = kvbus("picker", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "pip install '.[picker]'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--plaintext --tls-cert a", "contradict"),
        ("--port 9003", "are the same"),
        ("--tls-cert /no/such/file", "cannot use --tls-cert"),
        ("--grace 0", "--grace must be"),
    ],
)
def test_bad_flags(flags, words, monkeypatch):
    monkeypatch.setattr("kvbus.cli.process.start_logs", lambda *_: None)  # this process keeps its own logging
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    with pytest.raises(KvbusError, match=words):
        CliRunner().invoke(app, ["picker", *flags.split()], catch_exceptions=False)
