"""The router's own bridge behind CURVE, before https engines, and with no bus."""

import ssl

import pytest
import zmq.auth
from aiohttp import web

from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus, toml
from harness.waiting import PATIENCE, until
from kvbus import connect
from kvbus.plugin import Scope
from kvbus.router.embedded_bridge import ScopeLimiter
from support.rig import MODEL
from support.router import Router
from support.serving import tokenize


def test_with_curve_its_own_key_must_be_admitted_only_if_it_follows_more_buses(front, server, tmp_path):
    _, secret = zmq.auth.create_certificates(tmp_path, "bridge")
    (admitted := tmp_path / "consumers").mkdir()
    config = tmp_path / "c.toml"
    config.write_text(toml({"access": {"curve_key": secret, "curve_consumers": str(admitted)}}, []))
    engine = server()
    buses = ("--bus", free_endpoint(), "--bus", free_endpoint())
    refused = kvbus("router", f"vllm={engine.url}", "--config", config, *buses, "--port", free_ports(1))
    assert refused.returncode and f"into {admitted}" in refused.stderr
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


TEXT = "a private prompt that is long enough to fill some blocks"


def test_it_serves_its_bus_too_and_the_router_sees_a_command_from_there(front, server):
    router = front([server()])
    router.complete(TEXT)
    router.wait_until_cached({"prompt": TEXT})
    (name,) = router.workers()
    with connect(router.bus) as index:
        until(lambda: name in index.match(tokenize({"prompt": TEXT}), MODEL))
    assert kvbus("reset", name, "--bus", router.bus).returncode == 0
    until(lambda: not router.post("/match", model=MODEL, token_ids=tokenize({"prompt": TEXT})).json)


@pytest.fixture
def patched_router(processes, server, tmp_path):
    """Starts a router before one engine, and runs this code in it first."""

    def start(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        engine, config = server(), tmp_path / "c.toml"
        # There is no replay socket, as the bridge would find the changes there too.
        config.write_text(toml({}, [{"engine": "vllm", "url": engine.url, "events": engine.ranks[0].events}]))
        return Router(
            processes, "--config", config, "--set", "guess_seconds=0", env={"PYTHONPATH": str(tmp_path)}
        )

    return start


SLOW_ROUNDS = "from kvbus.bridge.events import pacing\npacing._INTERVAL, pacing._BURST = 3600, 1\n"
# As with a tap, whose changes wait for a flush of their own.
SLOW_FLUSHES = """
from kvbus.bridge import daemon
daemon.Pacing = type("Slow", (daemon.Pacing,), {"delay": lambda *_: 3600})
daemon.Publisher.flush_now = property(lambda _: lambda: None, lambda *_: None)
daemon.Publisher.send_heartbeats = lambda *_: None  # they flush too
"""


@pytest.mark.parametrize("code", [SLOW_ROUNDS, SLOW_FLUSHES], ids=["unread", "unpublished"])
def test_a_request_sees_the_small_changes_that_the_bridge_is_still_gathering(patched_router, code):
    router = patched_router(code).wait_for(1)
    for token in range(3):
        router.complete([token] * 17)
        router.wait_until_cached({"prompt": [token] * 17})
    until(lambda: router.complete([9] * 17).headers["X-Kvbus-Predicted-Tokens"] == "16")
    router.complete([8] * 17)
    until(lambda: router.post("/select", model=MODEL, token_ids=[8] * 17).json["cached_tokens"] == 16)


def test_a_fault_of_the_bridge_while_it_catches_up_is_logged_and_fails_no_request(patched_router):
    router = patched_router("from kvbus.bridge.sources import rounds\nrounds.read_now = lambda: 1 / 0\n")
    assert router.wait_for(1).complete().status == 200
    router.process.wait_for_log("the bridge could not catch up")


@pytest.mark.parametrize("model", [{"model": MODEL}, {}])
def test_a_request_is_served_as_soon_as_the_first_worker_is_logged_as_live(patched_router, model):
    router = patched_router("from kvbus.router.fleet import tracking\ntracking._SYNC_EVERY = 3600\n")
    router.process.wait_for_log(": live")
    assert router.post("/v1/completions", prompt="hello", **model).status == 200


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


def test_scopes_are_passed_on_within_a_bound_and_again_later():
    told, now = [], 0
    scopes = ScopeLimiter(lambda scope, _: told.append(scope.salt), lambda: now)
    for salt in ("x" * 2000, "0", *map(str, range(1000))):
        scopes.learn(Scope(salt=salt), None)
    now = 1
    scopes.learn(Scope(salt="0"), None)
    assert told == [*map(str, range(256)), "0"]
