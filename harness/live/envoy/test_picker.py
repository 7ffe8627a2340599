"""The picker behind real Envoy: make live-envoy"""

import gzip
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

import pytest

from harness.ports import free_endpoint, free_ports
from harness.waiting import PATIENCE, until
from support.api_server import ApiServer
from support.envoy import DESTINATION, Envoy, config
from support.picker import Picker
from support.rig import MODEL
from support.router import finish

TEXT = "a prompt that is long enough to fill several blocks of sixteen"
DUPLEX = "FULL_DUPLEX_STREAMED"
STREAM = {"model": MODEL, "prompt": TEXT, "stream": True}


@pytest.fixture
def stack():
    with ExitStack() as exits:
        yield exits


@pytest.fixture
def engines():
    started = [ApiServer(adapters=["sql"]), ApiServer()]
    yield started
    for engine in started:
        engine.fault = None
        engine.stop()


@pytest.fixture
def gateway(processes, engines, stack, tmp_path):
    def start(*flags, **wiring):
        picker = Picker(processes, *(f"vllm={each.url}" for each in engines), *flags).wait_for(2)
        return stack.enter_context(Envoy(config([picker.address], **wiring), tmp_path)), picker

    return start


@pytest.mark.parametrize("response_mode", ["NONE", DUPLEX, "STREAMED", "BUFFERED", "BUFFERED_PARTIAL"])
@pytest.mark.parametrize("request_mode", [DUPLEX, "BUFFERED"])
@pytest.mark.parametrize("wiring", ["original_dst", "override_host"])
def test_requests_are_routed_and_bookings_end(gateway, engines, wiring, request_mode, response_mode):
    pool = [each.name for each in engines] if wiring == "override_host" else None
    envoy, picker = gateway(pool=pool, request_body_mode=request_mode, response_body_mode=response_mode)
    envoy.headers = {DESTINATION: engines[1].name, "X-Prefiller-Host-Port": engines[1].name}
    envoy.headers["X-data-parallel-rank"] = "7"

    envoy.complete(TEXT)
    until(lambda: envoy.complete(TEXT).headers["X-Kvbus-Predicted-Tokens"] == "48")
    reply = envoy.complete(TEXT, stream=True, stream_options={"include_usage": True})
    assert (b'"cached_tokens":48' in reply.raw, reply.raw.endswith(b"[DONE]\n\n")) == (True, True)

    long = {"model": f"{MODEL}:sql", "prompt": "hi", "padding": "x" * 300_000}
    for body, headers in (
        (long, {}),
        (gzip.compress(json.dumps(long).encode()), {"Content-Encoding": "gzip"}),
    ):
        reply = envoy.call("POST", "/v1/completions", body, **headers)
        assert (reply.status, reply.headers["X-Kvbus-Worker"]) == (200, engines[0].name)
        assert engines[0].seen[-1].body == long | {"model": "sql"}
    for seen in engines[0].seen + engines[1].seen:
        assert not {"x-prefiller-host-port", "x-data-parallel-rank"} & set(map(str.lower, seen.headers))

    assert [card["id"] for card in envoy.get("/v1/models").json["data"]] == [MODEL, "sql"]
    assert envoy.get("/version").json == {"version": "0.35.0"}
    stored = {"id": envoy.post("/v1/responses", model=MODEL, input="hi").json["id"]}
    assert [envoy.get(f"/v1/responses/{stored['id']}").json for _ in range(3)] == [stored] * 3
    refused = envoy.post("/reset_prefix_cache")
    assert (refused.status, refused.headers["Content-Type"]) == (404, "application/json")
    assert "--client-route" in refused.json["error"]["message"]
    assert envoy.call("POST", "/v1/completions", b"").status == 400
    until(lambda: picker.booked() == 0)
    assert bool(picker.metric("comparisons_total", verdict="agrees")) == (response_mode != "NONE")
    assert picker.metric("proxied_total", outcome="abandoned") == 0

    for engine in engines:
        engine.fault = "hold_midway"
    for client_leaves in (True, False):
        with closing(envoy.send("POST", "/v1/completions", STREAM)) as connection:
            until(lambda: picker.booked() == 1)
            if "BUFFERED" not in response_mode:
                response = connection.getresponse()
                assert response.readline().startswith(b"data:")
                envoy.get("/v1/models")  # after this, the picker has seen all that Envoy sent before
                assert picker.booked() == 1
            if not client_leaves:
                engines[0].fault = engines[1].fault = None
                response = connection.getresponse() if "BUFFERED" in response_mode else response
                assert response.read().endswith(b"[DONE]\n\n")
        until(lambda: picker.booked() == 0)


@pytest.mark.parametrize("mode", ["NONE", "STREAMED", "BUFFERED_PARTIAL"])
def test_another_request_mode_is_explained(gateway, engines, mode):
    envoy, picker = gateway(request_body_mode=mode)
    reply = envoy.complete()
    assert (reply.status, f"`request_body_mode` is {mode}" in reply.json["error"]["message"]) == (500, True)
    assert ("FULL_DUPLEX_STREAMED or BUFFERED" in picker.process.log, engines[0].seen) == (True, [])


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])
def test_a_request_with_trailers(processes, engines, stack, tmp_path, mode):
    picker = Picker(processes, f"vllm={engines[0].url}").wait_for(1)
    whole = config([picker.address], request_body_mode=mode)
    manager = whole["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    manager["http_protocol_options"] = {"enable_trailers": True}
    envoy = stack.enter_context(Envoy(whole, tmp_path))
    body = json.dumps({"model": f"{MODEL}:sql", "prompt": TEXT}).encode()
    with socket.create_connection(("127.0.0.1", envoy.port), PATIENCE) as client:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
        client.sendall(b"%b%x\r\n%b\r\n0\r\nX-Sum: 1\r\n\r\n" % (head, len(body), body))
        assert client.recv(12) == b"HTTP/1.1 200"
    assert engines[0].seen[0].body == {"model": "sql", "prompt": TEXT}


def test_kserves_route_has_a_prefix_that_envoy_strips_after_the_pick(processes, engines, stack, tmp_path):
    picker = Picker(processes, *(f"vllm={each.url}" for each in engines)).wait_for(2)
    whole = config([picker.address], response_body_mode=DUPLEX)
    manager = whole["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    [route] = manager["route_config"]["virtual_hosts"][0]["routes"]
    # This is what a gateway makes of an HTTPRoute's PathPrefix /NAMESPACE/NAME, with a URLRewrite to /.
    route["match"] = {"path_separated_prefix": "/team/llama"}
    route["route"]["regex_rewrite"] = {"pattern": {"regex": "^/team/llama/*"}, "substitution": "/"}
    envoy = stack.enter_context(Envoy(whole, tmp_path))

    ask = partial(envoy.post, "/team/llama/v1/completions", model=MODEL, prompt=TEXT)
    holder = ask().headers["X-Kvbus-Worker"]
    until(lambda: ask().headers["X-Kvbus-Predicted-Tokens"] == "48")
    replies = [ask() for _ in range(6)]
    assert {(each.headers["X-Kvbus-Worker"], b'"cached_tokens":48' in each.raw) for each in replies} == {
        (holder, True)
    }
    assert [card["id"] for card in envoy.get("/team/llama/v1/models").json["data"]] == [MODEL, "sql"]
    for path in ("/sleep", "/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/completions/../../sleep"):
        refused = envoy.post(f"/team/llama{path}")
        assert (refused.status, "--client-route" in refused.json["error"]["message"]) == (404, True)


def test_a_body_of_many_megabytes_and_one_over_the_limit(gateway, engines):
    envoy, _ = gateway("--max-body", "20MB")
    assert envoy.complete("hi", padding="x" * 19_000_000).status == 200
    assert len((engines[0].seen + engines[1].seen)[0].body["padding"]) == 19_000_000
    assert envoy.call("POST", "/v1/completions", None, **{"Content-Length": "20000001"}).status == 413


def test_the_subset_hint(gateway, engines):
    envoy, _ = gateway(subset_header="x-subset")
    for engine in engines * 2:
        envoy.headers = {"x-subset": f"127.0.0.1:{free_ports(1)}, {engine.name}"}
        assert envoy.complete().headers["X-Kvbus-Worker"] == engine.name
    envoy.headers = {"x-subset": f"127.0.0.1:{free_ports(1)}"}
    assert envoy.complete().status == 503


def test_a_full_queue_gives_429_and_a_client_that_leaves_gives_up_its_place(gateway, engines):
    envoy, picker = gateway("--set", "queue=first_come", "--set", "queue_limit=1", "--set", "busy_requests=1")
    engines[0].fault = engines[1].fault = "hold"
    with ExitStack() as clients:
        for _ in engines:
            clients.enter_context(closing(envoy.send("POST", "/v1/completions", STREAM)))
        until(lambda: picker.booked() == 2)
        with closing(envoy.send("POST", "/v1/completions", STREAM)):
            until(lambda: picker.metric("waiting") == 1)
            shed = envoy.complete()
            assert (shed.status, shed.headers["Retry-After"]) == (429, "1")
        until(lambda: picker.metric("waiting") == 0)
    until(lambda: picker.booked() == 0)


def test_envoy_falls_back_and_the_booking_follows(gateway, engines):
    envoy, picker = gateway("--fallbacks", 1, pool=[each.name for each in engines], subset_header="x-subset")
    holder, other = engines
    tokens = list(
        TEXT.encode()
    )  # to tokenize a text, the picker would connect to the engine and find it gone
    holder.cache(tokens, {"model": MODEL}, 0)
    only_holder = {"x-subset": holder.name}
    ask = partial(envoy.call, "POST", "/v1/completions", {"model": MODEL, "prompt": tokens}, **only_holder)
    until(lambda: ask().headers["X-Kvbus-Predicted-Tokens"] == "48")
    holder._call(holder._runner.cleanup())  # its port closes, and its events stay live
    holder._call(holder._runner.setup())
    reply = envoy.complete(tokens)
    assert (reply.status, reply.headers["X-Kvbus-Worker"]) == (200, other.name)
    assert b'kvbus_picker_served_elsewhere_total{endpoint="known"} 1.0' in picker.get("/metrics").raw


@pytest.mark.parametrize("mode", ["NONE", DUPLEX])
def test_stopping_one_of_two_pickers_fails_no_request_and_cuts_no_stream(
    processes, engines, stack, tmp_path, mode
):
    bus = free_endpoint()
    processes.start("bridge", "--bus", bus, *(f"vllm={each.url}" for each in engines))
    logs = [tmp_path / f"access-{number}.jsonl" for number in range(2)]
    pickers = [Picker(processes, "--access-log", log, bus=bus).wait_for(2) for log in logs]
    envoy = stack.enter_context(
        Envoy(config([p.address for p in pickers], response_body_mode=mode), tmp_path)
    )
    envoy.wait_for_pickers(2)
    engines[0].fault = engines[1].fault = "hold_midway"
    streams = [envoy.send("POST", "/v1/completions", STREAM, **{"X-Request-Id": "held"}) for _ in range(4)]
    until(lambda: len(engines[0].seen + engines[1].seen) == 4)
    done, statuses = Event(), []

    def keep_asking():
        while not done.is_set():
            statuses.append(envoy.complete().status)

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(keep_asking) for _ in range(2)]
        try:
            pickers[0].process.send_signal(signal.SIGTERM)
            pickers[0].process.wait_for_log("the gateway's port is closed")
            before = len(statuses)
            until(lambda: len(statuses) > before + 20)
            assert pickers[0].process.poll() is None
            engines[0].fault = engines[1].fault = None
            assert all(finish(stream).raw.endswith(b"[DONE]\n\n") for stream in streams)
            assert pickers[0].process.wait(PATIENCE) == 0
        finally:
            done.set()
    assert ([asker.result() for asker in askers], set(statuses)) == ([None, None], {200})
    logged = [json.loads(line)["id"] for line in logs[0].read_text().splitlines()]
    assert "held" in logged, "the picker that was stopped had none of the streams"
