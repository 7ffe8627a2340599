"""The router as an HTTP server and as a hop, seen from plain sockets."""

import asyncio
import gzip
import http.client
import json
import socket
import sys
import zlib
from contextlib import ExitStack

import pytest
from aiohttp import web

from harness.processes import Processes
from harness.waiting import PATIENCE, until
from support.rig import MODEL
from support.router import Router, finish
from support.serving import Server

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BODY = json.dumps({"model": MODEL, "prompt": [1, 2]}).encode()
STREAM = json.dumps({"model": MODEL, "prompt": [1, 2], "stream": True}).encode()
MIB = 1 << 20


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as stack:
        stack.callback((engine := Server()).stop)
        processes = stack.enter_context(Processes(tmp_path_factory.mktemp("http")))
        limits = "--max-body", "4MiB", "--max-in-flight", "6MiB", "--tokenize-timeout", PATIENCE
        yield Router(processes, f"vllm={engine.url}", *limits).wait_for(1), engine


def connect(router, data=b""):
    connection = socket.create_connection(("127.0.0.1", router.port), PATIENCE)
    connection.sendall(data)
    return connection


def head(length, *lines, version="1.1"):
    lines = (f"POST /v1/completions HTTP/{version}", "Host: router", f"Content-Length: {length}", *lines)
    return "\r\n".join([*lines, "\r\n"]).encode()


def status(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def until_closed(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def test_every_connection_line_is_honoured_and_via_is_added(shared):
    router, engine = shared
    lines = (
        "Connection: X-One",
        "Connection: close, x-two",
        "X-One: 1",
        "X-Two: 2",
        "X-Three: 3",
        "Via: 1.1 edge",
    )
    answer = until_closed(connect(router, head(len(BODY), *lines) + BODY))
    seen = engine.seen[-1].headers
    assert [name for name in ("X-One", "X-Two", "X-Three", "Connection") if name in seen] == ["X-Three"]
    assert (seen["Via"], b"\r\nVia: 1.1 kvbus\r\n" in answer) == ("1.1 edge, 1.1 kvbus", True)


def test_requests_sent_ahead_are_answered_in_order_and_http_1_0_gets_no_chunks(shared):
    requests = head(len(STREAM)) + STREAM + b"GET /nowhere HTTP/1.1\r\nHost: a\r\n\r\n"
    answer = until_closed(connect(shared[0], requests + head(len(STREAM), version="1.0") + STREAM))
    _, chunked, missing, plain = answer.split(b"HTTP/1.1 ")
    assert chunked.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
    assert (missing[:3], plain.endswith(b"}\n\ndata: [DONE]\n\n")) == (b"404", True)


def test_a_body_may_be_awaited_chunked_or_compressed_and_an_upgrade_is_declined(shared):
    router, engine = shared
    with connect(router, head(len(BODY), "Expect: 100-continue")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert status(connection) == 200
        connection.sendall(head(len(BODY), "Connection: Upgrade", "Upgrade: h2c") + BODY)
        assert status(connection) == 200
    assert router.call("POST", "/v1/completions", iter([BODY[:9], BODY[9:]])).status == 200
    assert (
        router.call("POST", "/v1/completions", gzip.compress(BODY), **{"Content-Encoding": "gzip"}).status
        == 200
    )
    assert [seen.raw for seen in engine.seen[-4:]] == [BODY] * 4


def test_a_client_that_awaits_100_continue_gets_it_after_the_earlier_response(shared):
    waiting = head(len(BODY), "Expect: 100-continue", "Connection: close")
    connection, earlier = connect(shared[0], head(len(STREAM)) + STREAM + waiting), b""
    while b"100 Continue" not in earlier:
        part = connection.recv(4096)
        assert part
        earlier += part
    assert earlier.endswith(b"\r\n0\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n")
    connection.sendall(BODY)
    assert until_closed(connection).startswith(b"HTTP/1.1 200")


def test_queries_sent_ahead_keep_their_turn_among_other_requests_and_a_close_ends_them(shared):
    def query(body, *lines):
        return head(len(body), *lines).replace(b"/v1/completions", b"/query") + body

    good = json.dumps({"model": MODEL, "token_ids": [1, 2]}).encode()
    requests = [
        *[query(good)] * 50,
        head(len(STREAM)) + STREAM,
        query(b"{"),
        query(gzip.compress(good), "Content-Encoding: gzip"),
        query(good).replace(b"POST", b"GET"),
    ]
    answers = until_closed(connect(shared[0], b"".join([*requests, query(good)]))).split(b"HTTP/1.1 ")[1:]
    assert [int(answer[:3]) for answer in answers] == [200] * 51 + [400, 200, 405]
    assert [b'"scores"' in answer for answer in answers[49:]] == [True, False, False, True, False]

    last = query(good, "Expect: 100-continue", "Connection: close")
    connection, earlier = connect(shared[0], query(good) + last.removesuffix(good)), b""
    while not earlier.endswith(b"}HTTP/1.1 100 Continue\r\n\r\n"):
        earlier += (part := connection.recv(4096))
        assert part
    connection.sendall(good + query(good))
    assert until_closed(connection).count(b'"scores"') == 1


def test_each_of_several_offers_to_upgrade_is_declined_in_its_own_version(shared):
    offer = "Connection: Upgrade", "Upgrade: h2c"
    requests = head(len(BODY), *offer) + BODY + head(len(STREAM), *offer, version="1.0") + STREAM
    answer = until_closed(connect(shared[0], requests))
    assert (answer.count(b"HTTP/1.1 200"), answer.endswith(b"[DONE]\n\n")) == (2, True)


def test_zstd_is_undone_within_the_same_bounds(shared):
    router, engine = shared

    def status_for(packed):
        return router.call("POST", "/v1/completions", packed, **{"Content-Encoding": "zstd"}).status

    large, whole = BODY.ljust(2 * MIB), zstd.compress(BODY)
    for packed, plain in ((whole, BODY), (zstd.compress(large[:9]) + zstd.compress(large[9:]), large)):
        assert (status_for(packed), engine.seen[-1].raw == plain) == (200, True)
    wide = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    for broken in (
        whole[:-1],
        whole + b"more",
        whole + zstd.compress(b"") * 5000,
        wide.compress(BODY) + wide.flush(),
    ):
        assert status_for(broken) == 400
    assert status_for(zstd.compress(bytes(5 * MIB))) == 413


def test_every_form_of_gzip_and_deflate_is_undone(shared):
    router, engine = shared
    large = BODY.ljust(2 * MIB)
    for encoding, packed, plain in (
        ("deflate", zlib.compress(BODY), BODY),
        ("deflate", zlib.compress(BODY, wbits=-15), BODY),
        ("gzip", gzip.compress(large[:9]) + gzip.compress(large[9:]), large),
        ("gzip", gzip.compress(large, 0), large),
    ):
        reply = router.call("POST", "/v1/completions", packed, **{"Content-Encoding": encoding})
        assert (reply.status, engine.seen[-1].raw == plain) == (200, True)
    gzipped = {"Content-Encoding": "gzip"}
    whole = gzip.compress(BODY)
    for broken in (whole[:-1], whole + b"more", whole + gzip.compress(b"") * 5000):
        assert router.call("POST", "/v1/completions", broken, **gzipped).status == 400
    assert router.call("GET", "/health", **gzipped).status == 200


@pytest.mark.parametrize(
    ("sent", "expected", "cause"),
    [
        (b"POST /match HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400, b"chunk size"),
        (
            b"POST /match HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
            501,
            b"only Transfer-Encoding",
        ),
        (b"BREW /health HTTP/1.1\r\nHost: a\r\n\r\n", 501, b"this method"),
        (head(1, "Content-Length: 2"), 400, b"Duplicate Content-Length"),
        (head(1, "Content-Encoding: br", "Connection: close") + b"1", 415, b"Accept-Encoding: gzip"),
        (head(0, f"X-Long: {'a' * 70_000}"), 431, b"over 64 KiB"),
        (b"GET /%b HTTP/1.1\r\nHost: a\r\n\r\n" % (b"a" * 70_000), 414, b"shorter URL"),
        (b"GET /health HTTP/1.1\r\n\r\n", 400, b"one Host"),
        (head(0, "Host: second"), 400, b"one Host"),
        (b"GET /health HTTP/1.1\r\nHost: a/b\r\n\r\n", 400, b"one Host"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, b"neither HTTP/2 nor gRPC"),
        (b"GET /health?private\xe9 HTTP/1.1\r\nHost: a\r\n\r\n", 400, b"its URL"),
        (b"CONNECT router:443 HTTP/1.1\r\nHost: a\r\n\r\n", 400, b"not a forward proxy"),
    ],
    ids=lambda value: value[:24].decode("latin-1") if isinstance(value, bytes) else None,
)
def test_broken_http_is_told_its_cause(shared, sent, expected, cause):
    answer = until_closed(connect(shared[0], sent))
    assert (int(answer[9:12]), cause in answer, b"private" in answer) == (expected, True, False)


def test_a_client_that_closes_its_sending_side_gets_its_answer(shared):
    router, engine = shared
    engine.fault = "hold"
    connection = connect(router, head(len(STREAM)) + STREAM)
    connection.shutdown(socket.SHUT_WR)
    start = connection.recv(1)  # the router has seen the close, and tries whether the client is still there
    engine.fault = None
    answer = start + until_closed(connection)
    assert (answer[:17], answer.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")) == (b"HTTP/1.1 200 OK\r\n", True)


def test_over_http_1_0_a_cut_stream_ends_in_a_reset(shared):
    router, engine = shared
    engine.fault = "hang_up_midway"
    try:
        with pytest.raises(ConnectionResetError):
            until_closed(connect(router, head(len(STREAM), version="1.0") + STREAM))
    finally:
        engine.fault = None


@pytest.mark.parametrize("depth", [300, 5000, 600_000])
def test_json_that_is_nested_too_deeply_is_the_clients_fault(shared, depth):
    body = b'{"messages": [{"role": "user", "content": "hi"}], "tools": %b%b}' % (b"[" * depth, b"]" * depth)
    reply = shared[0].call("POST", "/v1/chat/completions", body)
    assert (reply.status, b"nested too deeply" in reply.raw) == (400, True)
    assert "plugin" not in shared[0].process.log


def test_what_a_body_takes_once_it_is_parsed_counts_as_in_flight(shared):
    router, engine = shared
    dense = {
        "model": MODEL,
        "prompt": [1, 2],
        "metadata": [{}] * 14_000,
    }  # 56 kB, and 1 MB or more as objects
    before = len(engine.seen)
    engine.fault = "hold"
    held = router.send("POST", "/v1/completions", dense)
    until(lambda: len(engine.seen) > before)
    refused = router.call("POST", "/v1/completions", dense)
    engine.fault = None
    assert (refused.status, finish(held).status) == (429, 200)
    assert router.call("POST", "/v1/completions", dense).status == 200


def test_anthropics_clients_get_the_fields_that_they_require_of_a_model(shared):
    [card] = shared[0].call("GET", "/v1/models", **{"anthropic-version": "2023-06-01"}).json["data"]
    assert (card["type"], card["display_name"], "created_at" in card) == ("model", MODEL, True)


def test_what_is_not_http_or_is_too_large_is_refused(shared):
    router, _ = shared
    packed = gzip.compress(bytes(5 * MIB))
    for request, expected in (
        (b"hello\r\n\r\n", 400),
        (head(1, "Transfer-Encoding: chunked"), 400),
        (head(4 * MIB + 1), 413),  # before any of the body is sent
        (head(len(packed), "Content-Encoding: gzip") + packed, 413),
    ):
        with connect(router, request) as connection:
            assert status(connection) == expected


def test_bytes_in_flight_are_capped_until_an_engine_has_taken_them(shared):
    router, engine = shared
    large, before = STREAM.ljust(3 * MIB), len(engine.seen)
    engine.fault = "hold"
    held = [router.send("POST", "/v1/completions", large)]
    until(lambda: len(engine.seen) == before + 1)
    with connect(router, head(len(large))) as connection:
        assert status(connection) == 429
    held.append(router.send("POST", "/v1/completions", STREAM))  # a small one still has room
    until(lambda: len(engine.seen) == before + 2)

    engine.fault = "hold_midway"
    responses = [connection.getresponse() for connection in held]
    responses.append(router.send("POST", "/v1/completions", large).getresponse())
    engine.fault = None
    assert [response.read().endswith(b"[DONE]\n\n") for response in responses] == [True] * 3


def test_a_large_body_is_read_in_another_process_and_routed_by_its_cache(shared):
    router, engine = shared
    body = {"model": MODEL, "messages": [{"role": "user", "content": "fills a few blocks " * 3}]}
    router.post("/v1/chat/completions", **body)
    router.wait_until_cached(body)
    del body["model"]  # so the router has to write one into the body
    reply = router.post("/v1/chat/completions", **body, metadata=(padding := [{"a": []}] * 150_000))
    assert reply.headers["X-Kvbus-Predicted-Tokens"] == "64"
    assert engine.seen[-1].body == body | {"model": MODEL, "metadata": padding}
    assert router.call("POST", "/v1/completions", BODY[:-1].ljust(2 * MIB)).status == 400


def test_a_client_that_stops_reading_holds_the_engine_back_and_is_then_closed(front, server):
    engine, written = server(), []

    async def without_end(request, body):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(bytes(MIB))
            written.append(MIB)
            await asyncio.sleep(0)

    engine._answer = without_end
    router = front([engine], "--timeout", "1")
    with connect(router, head(len(STREAM)) + STREAM):
        until(lambda: written)
        until(lambda: router.metric("proxied_total", outcome="abandoned") == 1)
    assert sum(written) < 64 * MIB  # what the sockets' buffers can hold
    assert (router.booked(), router.workers()[engine.name]["healthy"]) == (0, True)
