"""The picker, asked over real gRPC as a gateway would ask it. `make live-envoy` has real Envoy do so."""

import gzip
import json
from contextlib import ExitStack
from functools import partial
from itertools import count
from types import SimpleNamespace

import grpc
import pytest

from harness.processes import Processes
from harness.waiting import until
from support.api_server import ApiServer
from support.disaggregated import Fabric, Vllm
from support.envoy import DESTINATION
from support.picker import Picker, Result, Stream
from support.rig import MODEL
from support.serving import Server

DUPLEX = "FULL_DUPLEX_STREAMED"
both_request_modes = pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])
_numbers = count()


def new_body(**fields):
    return {
        "model": MODEL,
        "prompt": f"{next(_numbers):04} is a prompt that fills three blocks of sixteen.",
    } | fields


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """`plain` and `named` serve MODEL, and the picker knows the second by a host name."""
    with ExitStack() as stack:
        fabric = Fabric()
        engines = {
            "plain": ApiServer(adapters=["sql"]),
            "named": ApiServer(),
            "ranked": Server("ranked", ranks=2),
            "prefill": Vllm(fabric, "prefill", model="split"),
            "decode": Vllm(fabric, "decode", model="split"),
        }
        for engine in engines.values():
            stack.callback(engine.stop)
        engines["named"].url = engines["named"].url.replace("127.0.0.1", "localhost")
        arguments = [getattr(each, "argument", f"vllm={each.url}") for each in engines.values()]
        flags = "--plaintext --max-body 500kB --max-in-flight 700kB --client-route /pooling_too --fallbacks 1"
        flags += " --tokenize-timeout 30 --set decode_tail_tokens=0"
        processes = stack.enter_context(Processes(tmp_path_factory.mktemp("picker")))
        picker = Picker(processes, *arguments, *flags.split()).wait_for(6)
        channel = stack.enter_context(grpc.insecure_channel(picker.address))
        yield SimpleNamespace(picker=picker, channel=channel, **engines)
        assert "report this as a bug" not in picker.process.log


@pytest.fixture
def stream(fleet):
    """Opens streams. No booking may outlive them."""
    yield partial(Stream, fleet.channel)
    until(lambda: fleet.picker.booked() == 0)


def load(fleet, engine):
    return next(w["load"] for w in fleet.picker.workers().values() if w["url"] == engine.url)


def ask(stream, method, path, headers=None):
    with stream() as asked:
        asked.begin(method, path, headers, last=True)
        return Result(asked.reply())


@both_request_modes
def test_a_request_goes_to_the_ip_that_has_its_cache_with_its_body_intact(fleet, stream, mode):
    for holder, other in ((fleet.plain, fleet.named), (fleet.named, fleet.plain)):
        raw = json.dumps(body := new_body(padding="x" * 150_000), indent=1).encode()
        holder.cache(list(body["prompt"].encode()), body, 0)

        def predicted(subset=None, raw=raw):
            with stream(mode) as asked:
                picked = asked.post(raw, subset=subset)
                return asked.respond().headers["x-kvbus-predicted-tokens"] == "48" and picked

        # A free pick that came before the event could go to the other engine, and later ones would follow it.
        until(lambda holder=holder: predicted(holder.name))
        picked = until(predicted)
        assert (picked.destination, picked.body) == (f"{holder.name},{other.name}", raw)
        assert picked.part == ("request_headers" if mode == DUPLEX else "request_body")


@both_request_modes
@pytest.mark.parametrize("encoding", ["plain", "gzip"])
def test_an_adapter_is_named_in_the_engines_way_and_the_length_follows(fleet, stream, mode, encoding):
    body = new_body(model=f"{MODEL}:sql")
    packed = gzip.compress(json.dumps(body).encode())
    with stream(mode) as asked:
        picked = (
            asked.post(body)
            if encoding == "plain"
            else asked.post(packed, headers={"content-encoding": "gzip"})
        )
    assert picked.destination == fleet.plain.name  # no fallback has the adapter
    assert (picked.json, picked.headers["content-length"]) == (body | {"model": "sql"}, str(len(picked.body)))
    assert ("content-encoding" in picked.removed) == (encoding == "gzip")


def test_under_a_prefix_a_request_is_routed_by_cache_and_refused_in_its_apis_shape(fleet, stream):
    body = new_body()
    fleet.plain.cache(list(body["prompt"].encode()), body, 0)

    def predicted():
        with stream() as asked:
            asked.post(body, "/team/llama/v1/completions?a=b", subset=fleet.plain.name)
            return asked.respond().headers["x-kvbus-predicted-tokens"] == "48"

    until(predicted)
    refused = ask(stream, "POST", "/anthropic/v1/messages")
    assert (refused.status, refused.json["type"]) == (400, "error")
    assert ask(stream, "PUT", "/team/v1/completions").headers["allow"] == "OPTIONS,POST"


def test_a_large_piece_of_a_response_goes_back_in_small_ones(stream):
    whole = bytes(range(256)) * 1000
    with stream(response_mode=DUPLEX) as asked:
        asked.post(new_body())
        asked.respond()
        asked.send(response_body={"body": whole, "end_of_stream": True})
        pieces = [asked.reply().response_body.response.body_mutation.streamed_response for _ in range(5)]
    assert b"".join(piece.body for piece in pieces) == whole
    assert [(len(piece.body) < 65_000, piece.end_of_stream) for piece in pieces] == [(True, False)] * 4 + [
        (True, True)
    ]


def test_nginx_gets_a_pick_by_cache_that_stays_booked_after_its_call(fleet, stream):
    body = new_body(max_tokens=1)
    fleet.named.cache(list(body["prompt"].encode()), body, 0)
    until(lambda: stream().post_as_nginx(body).destination == fleet.named.name)
    assert load(fleet, fleet.named)["requests"] >= 1
    assert stream().post_as_nginx(b"").destination
    split = stream().post_as_nginx(new_body(model="split", max_tokens=1))
    assert (split.destination, "x-prefiller-host-port" in split.headers) == (fleet.decode.name, False)


@pytest.mark.parametrize(
    ("fields", "headers", "words"),
    [
        ({"model": f"{MODEL}:sql"}, {}, "as the engine itself does"),
        ({"model": "other"}, {"x-llm-d-model-name-rewrite": MODEL}, "as the engine itself does"),
        ({"kv_transfer_params": {"remote_host": "elsewhere"}}, {}, "`kv_transfer_params`"),
        ({}, {"x-prefiller-host-port": "elsewhere:1"}, "x-prefiller-host-port"),
    ],
)
def test_nginx_is_refused_a_request_that_would_have_to_change(stream, fields, headers, words):
    refused = stream().post_as_nginx(new_body(**fields), headers)
    assert (refused.status, words in refused.json["error"]["message"]) == (422, True)


def test_a_websocket_is_declined(stream):
    with stream(DUPLEX) as asked:
        assert asked.post(new_body(), headers={"sec-websocket-key": "a3ZidXM="}).status == 426


@both_request_modes
def test_a_clients_own_routing_headers_never_survive(fleet, stream, mode):
    names = ["x-prefiller-host-port", "x-llm-d-encoder-hosts-ports", "x-data-parallel-rank", "x-kvbus-token"]
    names.append("x-prefiller-url")
    forged = dict.fromkeys([*names, DESTINATION], "9") | {"authorization": "Bearer k\xe9y"}
    with stream(mode) as asked:
        picked = asked.post(new_body(), headers=forged)
    assert (picked.removed, list(picked.headers)) == (set(names), [DESTINATION])
    with stream(mode) as asked:
        picked = asked.post(new_body(model="ranked"), headers=forged)
        worker = asked.respond().headers["x-kvbus-worker"]
    assert (
        picked.headers["x-data-parallel-rank"]
        == fleet.picker.workers()[worker]["headers"]["X-data-parallel-rank"]
    )
    assert "x-data-parallel-rank" not in picked.removed
    tokenized = fleet.ranked.tokenized[-1].headers
    assert ("Authorization" in tokenized, [name for name in names if name in tokenized]) == (True, [])


def test_a_disaggregated_pair_is_booked_and_the_prefill_worker_is_named(fleet, stream):
    with stream() as asked:
        body = new_body(model="split")
        picked = asked.post(body, headers={"x-prefiller-host-port": "9"}, subset=fleet.decode.name)
        assert (picked.destination, picked.json) == (fleet.decode.name, body)
        assert (picked.headers["x-prefiller-host-port"], picked.removed) == (fleet.prefill.name, set())
        assert [load(fleet, each)["requests"] for each in (fleet.prefill, fleet.decode)] == [1, 1]
        assert asked.respond().headers["x-kvbus-prefill-worker"] == fleet.prefill.name
        assert [load(fleet, each)["requests"] for each in (fleet.prefill, fleet.decode)] == [0, 1]


def test_a_subset_hint_limits_the_pick_and_its_fallbacks(fleet, stream):
    def pick(subset):
        with stream() as asked:
            picked = asked.post(new_body(), subset=subset)
            return picked.status or set(picked.destination.split(","))

    for name in (fleet.plain.name, fleet.named.name):
        assert pick(f"[::1]:1, {name}") == pick(["nonsense", name]) == {name}
    assert pick("127.0.0.1") == {fleet.plain.name, fleet.named.name}
    assert [pick(subset) for subset in ("", [], "127.0.0.2", fleet.ranked.name)] == [503] * 4


def test_the_booking_moves_to_the_endpoint_that_served(fleet, stream):
    with stream() as asked:
        asked.post(new_body(), subset=fleet.named.name)
        assert asked.respond(served=fleet.plain.name).headers["x-kvbus-worker"] == fleet.plain.name
        assert [load(fleet, each)["requests"] for each in (fleet.named, fleet.plain)] == [0, 1]
    until(lambda: fleet.picker.booked() == 0)
    with stream() as asked:
        asked.post(new_body())
        unknown = asked.respond(headers={"x-kvbus-worker": "forged"}, served="127.0.0.1:1")
        assert (unknown.headers, unknown.removed, fleet.picker.booked()) == ({}, {"x-kvbus-worker"}, 0)


def test_with_response_bodies_off_the_booking_lasts_as_long_as_the_stream(fleet, stream):
    answered = fleet.picker.metric("proxied_total", outcome="answered")
    with stream() as asked:
        asked.post(new_body(stream=True), subset=fleet.plain.name)
        asked.respond()
        until(lambda: load(fleet, fleet.plain)["prefill_tokens"] == 0)  # although no first token is seen
        assert fleet.picker.booked() == 1
    until(lambda: fleet.picker.metric("proxied_total", outcome="answered") == answered + 1)


@pytest.mark.parametrize("ending", ["body", "trailers"])
@pytest.mark.parametrize("mode", [DUPLEX, "STREAMED"])
def test_with_response_bodies_on_the_first_token_and_the_hit_are_seen(fleet, stream, mode, ending):
    def counts():
        metric = fleet.picker.metric
        return metric("first_token_seconds_count", streamed="true"), metric(
            "comparisons_total", verdict="too_low"
        )

    body, before = new_body(stream=True, stream_options={"include_usage": True}), counts()
    usage = {"prompt_tokens": len(body["prompt"]), "prompt_tokens_details": {"cached_tokens": 32}}
    with stream(response_mode=mode) as asked:
        asked.post(body, subset=fleet.plain.name)
        asked.respond(headers={"content-type": "text/event-stream"})
        assert load(fleet, fleet.plain)["prefill_tokens"] > 0
        chunks = (
            (b"data: {}\n\n", False),
            (f"data: {json.dumps({'usage': usage})}\n\n".encode(), ending == "body"),
        )
        for data, last in chunks:
            asked.send(response_body={"body": data, "end_of_stream": last})
            reply = asked.reply()
            echo = reply.response_body.response.body_mutation.streamed_response
            assert reply.HasField("response_body")
            assert (echo.body, echo.end_of_stream) == ((data, last) if mode == DUPLEX else (b"", False))
            assert load(fleet, fleet.plain)["prefill_tokens"] == 0
        if ending == "trailers":
            asked.send(response_trailers={})
            assert asked.reply().HasField("response_trailers")
        assert (fleet.picker.booked(), counts()) == (0, (before[0] + 1, before[1] + 1))


@pytest.mark.parametrize("mode", [DUPLEX, "STREAMED", "NONE"])
def test_usage_is_asked_for_only_where_it_can_be_kept_from_the_client(fleet, stream, mode):
    body, before = new_body(stream=True), fleet.picker.metric("comparisons_total")
    usage = {"prompt_tokens": len(body["prompt"]), "prompt_tokens_details": {"cached_tokens": 0}}
    last = f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n".encode()
    with stream(response_mode=mode) as asked:
        sent = asked.post(body, subset=fleet.plain.name)
        assert sent.json == body | ({} if mode == "NONE" else {"stream_options": {"include_usage": True}})
        if mode == "NONE":
            return
        assert int(sent.headers["content-length"]) == len(sent.body)
        head = asked.respond(headers={"content-type": "text/event-stream", "content-length": "9"})
        assert "content-length" in head.removed
        got = b""
        for data in (b"data: {}\n\n" + last[:30], last[30:-1], b"\ndata: [DONE]\n\n"):
            asked.send(response_body={"body": data, "end_of_stream": b"DONE" in data})
            mutation = asked.reply().response_body.response.body_mutation
            got += mutation.streamed_response.body if mode == DUPLEX else mutation.body
        assert got == b"data: {}\n\ndata: [DONE]\n\n"
        assert fleet.picker.metric("comparisons_total") == before + 1


def test_an_engines_failure_and_a_client_that_leaves_are_counted_as_such(fleet, stream):
    for status, outcome in ((500, "error"), (None, "abandoned"), (200, "abandoned")):
        counted = partial(fleet.picker.metric, "proxied_total", outcome=outcome)
        before = counted()
        with stream(response_mode=DUPLEX) as asked:
            asked.post(new_body(model="ranked"))
            if status:
                asked.respond(status)
        until(lambda counted=counted, before=before: counted() == before + 1)


def test_trailers_end_a_full_duplex_request(stream):
    raw = json.dumps(new_body()).encode()
    with stream() as asked:
        asked.begin("POST", "/v1/completions?a=b")
        asked.send(request_body={"body": raw})
        asked.send(request_trailers={})
        assert Result(asked.reply()).destination
        piece = asked.reply().request_body.response.body_mutation.streamed_response
        assert (piece.body, piece.end_of_stream, asked.reply().HasField("request_trailers")) == (
            raw,
            False,
            True,
        )


def test_requests_with_no_body(fleet, stream):
    assert {card["id"] for card in ask(stream, "GET", "/v1/models").json["data"]} == {
        MODEL,
        "sql",
        "ranked",
        "split",
    }
    assert ask(stream, "GET", "/v1/models/org%2Fmodel").json["id"] == MODEL
    fleet.named.stored["resp_x"] = {"id": "resp_x"}
    assert ask(stream, "GET", "/v1/responses/resp_x").destination == fleet.named.name
    assert ask(stream, "OPTIONS", "/v1/chat/completions").destination
    named = ask(stream, "GET", "/pooling_too", {"x-kvbus-worker": fleet.plain.name})
    assert (named.destination, named.removed) == (fleet.plain.name, {"x-kvbus-worker"})


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/reset_prefix_cache", 404),
        ("GET", "/metrics", 404),
        ("POST", "/v1/completions/../../sleep", 404),
        ("POST", "/v1/responses/a%2F..%2F..%2F..%2Fsleep%3F/cancel", 404),
        ("GET", "/v1/models/../../metrics", 404),
        ("OPTIONS", "/v1/models/../../sleep", 405),
        ("GET", "/v1/completions", 405),
    ],
)
def test_other_routes_do_not_pass(stream, method, path, status):
    assert ask(stream, method, path).status == status


@both_request_modes
def test_refusals_have_the_routers_statuses_and_bodies(fleet, stream, mode):
    def refusal(body, **options):
        with stream(mode) as asked:
            return asked.post(body, **options)

    assert refusal(b"{not JSON").status == 400
    assert refusal(new_body(), headers={"x-a": "b\r\nx-c: d"}).status == 400
    assert refusal(new_body(cache_salt=1)).status == 422
    assert refusal(b"x" * 500_001, headers={"content-length": ""}).status == 413
    assert refusal(b"{}", headers={"content-length": "500001"}).status == 413
    unknown = refusal(new_body(model="other"))
    assert (unknown.json["error"]["code"], unknown.headers) == (404, {"content-type": "application/json"})
    assert refusal({"model": "other"}, path="/v1/messages").json["error"]["type"] == "not_found_error"
    large = new_body(padding="x" * 400_000)
    with stream(mode) as holding:
        assert holding.post(large).destination
        shed = refusal(large)
        assert (shed.status, shed.headers["retry-after"]) == (429, "1")
        assert fleet.picker.get("/workers").status == 200
        holding.respond()
        assert refusal(large).destination


@pytest.mark.parametrize("mode", ["NONE", "STREAMED", "BUFFERED_PARTIAL"])
def test_another_body_mode_is_explained_to_the_client_and_in_the_log(fleet, stream, mode):
    with stream(mode) as asked:
        refused = asked.post(new_body())
    assert (refused.status, f"`request_body_mode` is {mode}," in refused.json["error"]["message"]) == (
        500,
        True,
    )
    assert refused.json["error"]["message"] in fleet.picker.process.log


def test_a_stream_that_is_not_ext_proc_is_refused(stream):
    with stream() as asked:
        asked.send(request_body={"body": b"{}"})
        assert "request_header_mode" in Result(asked.reply()).json["error"]["message"]
    with stream() as asked:
        asked.send(b"\xff\xff")
        assert asked.call.code() == grpc.StatusCode.INVALID_ARGUMENT
