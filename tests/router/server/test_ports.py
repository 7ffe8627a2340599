"""The router's ports: the operators' own, TLS, browsers, and closing."""

import http.client
import os
import signal
import ssl
import urllib.request
from contextlib import closing
from copy import copy
from pathlib import Path

import pytest
from aiohttp import web

from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus
from harness.waiting import PATIENCE, listening, until
from kvbus.base.errors import KvbusError
from kvbus.router.server.cors import Cors
from support.certificates import self_signed
from support.router import Router


def test_an_admin_port_takes_all_but_the_clients_routes(processes, api_server):
    engine, port = api_server(), free_ports(1)
    listed = "--admin-route", "/sleep", "--client-route", "/v1/novel"
    clients = Router(processes, f"vllm={engine.url}", "--admin-port", port, *listed)
    operators = copy(clients)
    operators.port = port
    until(lambda: listening(port))
    operators.wait_for(1)
    until(lambda: operators.get("/ready").status == 200)  # the index may load after the worker is live
    for method, path, on_main, on_admin in (
        *(("GET", path, 200, 200) for path in ("/health", "/ready")),
        *(("GET", path, 404, 200) for path in ("/workers", "/metrics", "/openapi.json")),
        *(("POST", path, 404, 422) for path in ("/drain", "/query", "/select", "/reservations")),
        ("POST", "/sleep", 404, 200),
        ("POST", "/v1/novel", 200, 404),
        ("GET", "/v1/models", 200, 404),
    ):
        statuses = [
            each.call(method, path, {} if method == "POST" else None).status for each in (clients, operators)
        ]
        assert (path, statuses) == (path, [on_main, on_admin])
    assert operators.call("GET", "/workers", **{"X-Forwarded-For": "192.0.2.1"}).status == 200


def test_an_admin_host_needs_its_port():
    done = kvbus("router", "--admin-host", "127.0.0.1", "--bus", free_endpoint(), "--port", free_ports(1))
    assert (done.returncode, "give --admin-port" in done.stderr) == (2, True)


def test_a_cors_origin_is_read_as_a_browser_sends_it_or_is_refused():
    allowed = Cors(["HTTPS://App.example:443/"]).headers({"Origin": "https://app.example"})
    assert allowed["Access-Control-Allow-Origin"] == "https://app.example"
    for wrong in ("app.example", "https://app.example/chat", "https://*.example", "http://a,http://b"):
        with pytest.raises(KvbusError, match="is not an origin"):
            Cors([wrong])


def test_tls_and_a_browsers_preflight(processes, server, certificate):
    cert, key = certificate
    flags = "--tls-cert", cert, "--tls-key", key, "--cors-origin", "https://app.example"
    router = Router(processes, f"vllm={server().url}", *flags)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert)),
    )

    def call(method, headers, body=None):
        url = f"https://localhost:{router.port}/v1/completions"
        with opener.open(
            urllib.request.Request(url, body, headers, method=method), timeout=PATIENCE
        ) as reply:
            return reply.headers, reply.read()

    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed, _ = call("OPTIONS", asked | {"Origin": "https://app.example"})
    assert allowed["Access-Control-Allow-Origin"] == "https://app.example"
    assert allowed["Access-Control-Allow-Headers"] == "authorization"
    with pytest.raises(urllib.request.HTTPError, match="403") as refused:
        call("OPTIONS", asked | {"Origin": "https://other.example"})
    refused.value.close()
    with pytest.raises(OSError, match=r"closed|reset"):
        router.get("/health")

    def stream():
        try:
            return call("POST", {"Origin": "https://app.example"}, b'{"prompt": "hi", "stream": true}')
        except urllib.request.HTTPError as error:  # until the worker is found
            error.close()

    headers, body = until(stream)
    assert "X-Kvbus-Worker" in headers["Access-Control-Expose-Headers"]
    assert body.endswith(b"data: [DONE]\n\n")


def test_closing_tls_loses_nothing_and_does_not_wait_for_an_idle_client(processes, server, certificate):
    (cert, key), engine, large = certificate, server(), bytes(8 << 20)

    async def answer(request, body):
        return web.Response(body=large)

    engine._answer = answer
    flags = "--tls-cert", cert, "--tls-key", key, "--unready", "0", "--grace", "600"
    router, trust = Router(processes, f"vllm={engine.url}", *flags), ssl.create_default_context(cafile=cert)
    client = http.client.HTTPSConnection("localhost", router.port, timeout=PATIENCE, context=trust)

    def fetch(**headers):
        client.request("POST", "/v1/completions", b'{"prompt": [1]}', headers)
        return client.getresponse().read()

    with closing(client):
        until(lambda: fetch(Connection="close") == large)
        assert fetch() == large
        router.process.terminate()
        assert router.process.wait(PATIENCE / 2) == 0  # TLS itself would give up after 30 s


def test_after_sigterm_it_is_unready_but_still_serves(front, server):
    router = front([server()], "--unready", "600")
    router.process.terminate()
    until(lambda: router.get("/ready").status == 503)
    reply = router.complete()
    assert (reply.status, reply.headers["Connection"]) == (200, "close")


def test_sighup_takes_up_a_new_certificate_and_token_and_keeps_the_old_if_they_are_faulty(
    processes, server, certificate, tmp_path
):
    (cert, key), token = certificate, tmp_path / "token"
    token.write_text("first")
    env = os.environ | {"KVBUS_ROUTER_TOKEN_FILE": str(token)}
    router = Router(processes, f"vllm={server().url}", "--tls-cert", cert, "--tls-key", key, env=env)

    def reload(count):
        router.process.send_signal(signal.SIGHUP)
        until(lambda: router.process.log.count("read the keys and certificates again") == count)

    def status_with(given):
        with closing(http.client.HTTPSConnection("localhost", router.port, context=trust)) as client:
            client.request("GET", "/workers", headers={"X-Kvbus-Token": given})
            return client.getresponse().status

    self_signed(tmp_path, "DNS:localhost")
    token.write_text("second")
    trust = ssl.create_default_context(cafile=cert)
    reload(1)
    assert (status_with("first"), status_with("second")) == (401, 200)

    Path(cert).write_text("half a file")
    token.write_text("")
    reload(2)
    assert (status_with(""), status_with("second")) == (401, 200)
    assert router.process.log.count("stays in force") == 2
