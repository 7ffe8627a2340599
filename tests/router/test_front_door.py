"""Who may use which route, on which port, and what the operator can see."""

import codecs
import http.client
import json
import re
import ssl
import urllib.request
from contextlib import closing
from copy import copy
from pathlib import Path

import anthropic
import openai
import pytest
from aiohttp import web

from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus, toml
from harness.waiting import PATIENCE, listening, until
from kvbus.base.errors import KvbusError
from kvbus.router.server.cors import Cors
from kvbus.router.service import exposure
from support.rig import MODEL
from support.router import Router

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yml"
TEXT = "a private prompt that is long enough to fill some blocks"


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
    assert "anyone who reaches" not in clients.process.log


def test_operators_routes_beyond_loopback_with_no_token_bring_a_warning():
    everywhere, local = "http://0.0.0.0:8090", "http://127.0.0.1:8091"
    assert exposure([everywhere], b"").endswith(
        "set KVBUS_ROUTER_TOKEN, or move those routes with --admin-port"
    )
    assert re.search(r"reaches https://\[::\]:8091 .*TOKEN$", exposure([local, "https://[::]:8091"], b""))
    assert exposure([everywhere], b"sesame") is None
    for urls in ([local], ["http://localhost:8090"], ["https://[::1]:8090"], [everywhere, local]):
        assert exposure(urls, b"") is None


def test_an_admin_host_needs_its_port():
    done = kvbus("router", "--admin-host", "127.0.0.1", "--bus", free_endpoint(), "--port", free_ports(1))
    assert (done.returncode, "give --admin-port" in done.stderr) == (2, True)


@pytest.mark.parametrize("own_bridge", [True, False])
def test_an_engine_is_sent_its_rotated_key_and_no_request_fails(processes, server, tmp_path, own_bridge):
    engine, key_file, keys = server(), tmp_path / "engine-key", tmp_path / "keys"
    key_file.write_text("old-key")
    keys.write_text("client-key")
    table = {"engine": "vllm", "url": engine.url, "api_key_file": str(key_file)}
    if own_bridge:
        (config := tmp_path / "c.toml").write_text(toml({}, [table]))
        router = Router(processes, "--config", config, "--api-keys", keys)
    else:
        processes.bridge(bus := free_endpoint(), table)
        router = Router(processes, "--api-keys", keys, bus=bus, env={"KVBUS_API_KEY_FILE": str(key_file)})
    router.wait_for(1).headers = {"Authorization": "Bearer client-key"}

    # Text meets the new key at the engine's tokenize route, and token ids meet it in the request itself.
    for key, prompt in (("old-key", TEXT), ("second-key", TEXT), ("third-key", [1, 2])):
        key_file.write_text(f"{key}\r\n")
        engine.api_key = key
        reply = router.complete(prompt)
        assert (reply.status, "X-Kvbus-Predicted-Tokens" in reply.headers) == (200, True)
        assert engine.seen[-1].headers["Authorization"] == f"Bearer {key}"

    engine.api_key = "unknown-key"
    assert router.complete([1, 2]).status == 401
    router.process.wait_for_log(f"{engine.url} refuses the router's API key")
    assert not re.search("(old|second|third|client)-key", router.process.log)


def test_a_cors_origin_is_read_as_a_browser_sends_it_or_is_refused():
    allowed = Cors(["HTTPS://App.example:443/"]).headers({"Origin": "https://app.example"})
    assert allowed["Access-Control-Allow-Origin"] == "https://app.example"
    for wrong in ("app.example", "https://app.example/chat", "https://*.example", "http://a,http://b"):
        with pytest.raises(KvbusError, match="is not an origin"):
            Cors([wrong])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_both_sdks_send_a_key_that_the_engine_never_sees(processes, api_server, tmp_path):
    engine, keys = api_server(), tmp_path / "keys"
    keys.write_bytes(codecs.BOM_UTF8 + b"# the search team\r\nfirst-key\r\n\r\nsecond-key\r\n")
    env = {"KVBUS_API_KEY": "engine-key", "KVBUS_ROUTER_TOKEN": "sesame"}
    router = Router(processes, f"vllm={engine.url}", "--api-keys", keys, env=env)
    router.headers = {"X-Kvbus-Token": "sesame"}
    router.wait_for(1)

    def complete(key):
        client = openai.OpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0)
        return client.completions.create(model=MODEL, prompt="hi")

    def message(key):
        client = anthropic.Anthropic(base_url=router.url, api_key=key, max_retries=0)
        return client.messages.create(model=MODEL, max_tokens=1, messages=[{"role": "user", "content": "hi"}])

    assert complete("first-key") and message("second-key")
    for sdk, ask in ((openai, complete), (anthropic, message)):
        with pytest.raises(sdk.AuthenticationError):
            ask("engine-key")
    for seen in (*engine.seen, *engine.tokenized, *(seen for _, _, seen in engine.calls)):
        assert (seen.headers["Authorization"], "X-Api-Key" in seen.headers) == ("Bearer engine-key", False)

    router.headers = {"Authorization": "Bearer first-key"}
    assert [router.post("/drain", worker=engine.name).status, router.get("/v1/models").status] == [401, 200]
    keys.write_text("second-key")
    until(lambda: router.get("/v1/models").status == 401)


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
    assert (
        "Access-Control-Allow-Origin" not in call("OPTIONS", asked | {"Origin": "https://other.example"})[0]
    )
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


def test_the_access_log_and_the_metrics_have_the_figures_and_no_prompt(front, server, tmp_path):
    engine, path = server(), tmp_path / "access.log"
    router = front([engine], "--access-log", path)
    router.headers = {"X-Request-Id": ""}
    given_id = router.complete(TEXT, cache_salt="hush").headers["X-Request-Id"]
    router.wait_until_cached({"prompt": TEXT}, cache_salt="hush")
    router.headers = {"X-Request-Id": 'mine", "worker": "forged'}
    router.complete(TEXT, cache_salt="hush", stream=True)
    router.complete(TEXT, model="a private name")
    until(lambda: path.read_text().count("\n") == 3)
    first, second, refused = map(json.loads, path.read_text().splitlines())
    assert first["id"] == given_id == engine.seen[0].headers["X-Request-Id"] != ""
    assert (second["id"], second["worker"], refused["status"]) == (
        router.headers["X-Request-Id"],
        engine.name,
        404,
    )
    assert (second["prompt_tokens"], second["predicted_tokens"], second["reported_tokens"]) == (
        len(TEXT),
        48,
        48,
    )
    assert 0 < second["tokenize_seconds"] < second["first_token_seconds"] < second["seconds"]

    assert router.metric("first_token_seconds_count", model=MODEL, streamed="true") == 1
    assert router.metric("tokenize_seconds_count", model=MODEL) == 2
    metrics = router.get("/metrics").raw.decode()
    assert not re.search("private|hush", path.read_text() + metrics + router.process.log)
    for name in set(re.findall(r"kvbus_\w+", ALERTS.read_text())):
        assert re.search(rf"^{name}\b", metrics, re.MULTILINE), name


def test_beside_a_running_bridge_it_says_to_leave_the_engines_out(processes, server):
    engine, bus = server(), free_endpoint()
    processes.bridge(bus, {"engine": "vllm", "url": engine.url}).wait_for_log(": live")
    done = kvbus("router", f"vllm={engine.url}", "--bus", bus, "--port", free_ports(1))
    assert (
        done.returncode,
        f"leave the engines out of this command: kvbus router --bus {bus}" in done.stderr,
    ) == (2, True)


def test_a_checkpoint_keeps_what_the_engine_no_longer_replays(front, server, tmp_path):
    engine, flags = server(), ("--checkpoint", tmp_path / "state")
    router = front([engine], *flags)
    router.complete(TEXT)
    router.wait_until_cached({"prompt": TEXT})
    router.complete("another prompt that fills a block")
    router.wait_until_cached({"prompt": "another prompt that fills a block"})
    router.process.terminate()
    assert router.process.wait(PATIENCE) == 0
    engine.ranks[0]._kept.popleft()
    front([engine], *flags).wait_until_cached({"prompt": TEXT})


def test_a_checkpoint_needs_a_bridge_in_the_router(processes, tmp_path):
    done = kvbus("router", "--checkpoint", tmp_path, "--bus", free_endpoint(), "--port", free_ports(1))
    assert (done.returncode, "give ENGINE=URL or --config FILE" in done.stderr) == (2, True)
    # That variable is for a bridge on the same machine.
    assert Router(processes, env={"KVBUS_CHECKPOINT": str(tmp_path)}).get("/health").status == 200
