"""The router's own bridge behind CURVE, before https engines, and with no bus."""

import shutil
import ssl

import pytest
import zmq.auth
from aiohttp import web

from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus, toml
from support.router import Router


def test_with_curve_it_starts_only_once_its_own_key_is_admitted(front, server, tmp_path):
    public, secret = zmq.auth.create_certificates(tmp_path, "bridge")
    (admitted := tmp_path / "consumers").mkdir()
    config = tmp_path / "c.toml"
    config.write_text(toml({"access": {"curve_key": secret, "curve_consumers": str(admitted)}}, []))
    engine = server()
    refused = kvbus(
        "router", f"vllm={engine.url}", "--config", config, "--bus", free_endpoint(), "--port", free_ports(1)
    )
    assert refused.returncode and f"into {admitted}" in refused.stderr
    shutil.copy(public, admitted)
    router = front([engine], "--config", config)
    router.complete([7] * 17)
    router.wait_until_cached({"prompt": [7] * 17})


def test_its_own_workers_serve_though_the_bus_has_never_been_up(processes, server):
    router = Router(processes, f"vllm={server().url}", bus=f"nats://127.0.0.1:{free_ports(1)}")
    assert router.wait_for(1, "unheard").complete().status == 200


@pytest.fixture
def secure(server, certificate):
    """An engine that also listens with a certificate for the name localhost alone; its port; its CA."""
    cert, key = certificate
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key)
    engine, port = server(), free_ports(1)
    engine._call(web.TCPSite(engine._runner, "127.0.0.1", port, ssl_context=context).start())
    return engine, port, cert


def test_an_address_from_dns_is_checked_by_its_name_even_if_added_later(processes, secure, tmp_path):
    _, port, cert = secure
    config = tmp_path / "c.toml"
    config.write_text("worker = []")
    router = Router(processes, "--config", config)
    table = {"engine": "vllm", "url": f"https://localhost:{port}", "follow_dns": True, "ca_file": cert}
    config.write_text(toml({}, [table]))
    reply = router.wait_for(1).complete()
    assert (reply.status, reply.headers["X-Kvbus-Predicted-Tokens"]) == (200, "0")


def test_a_certificate_for_another_name_is_refused_and_the_log_says_so(processes, secure, tmp_path):
    engine, port, cert = secure
    table = {
        "engine": "vllm",
        "url": engine.url,
        "advertise_url": f"https://127.0.0.1:{port}",
        "ca_file": cert,
    }
    (tmp_path / "c.toml").write_text(toml({}, [table]))
    router = Router(processes, "--config", tmp_path / "c.toml").wait_for(1)
    assert (router.complete().status, engine.seen) == (503, [])
    router.process.wait_for_log("its certificate is not trusted, or is for another name")
