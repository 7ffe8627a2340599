import gzip
import json
from dataclasses import asdict

import jsonschema
import pytest

import kvbus
from harness.ports import free_endpoint
from harness.processes import Processes
from harness.processes import kvbus as command
from harness.waiting import caught_up, until
from support.engines import ZmqEngine
from support.rig import MODEL
from support.router import Router
from support.vllm import END, A, B, C, batch, removed, stored, worker

IMAGE = {"extra_keys": [[["cat", 3]]]}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Instance 7 has two ranks. `tiers` has A on the GPU and B on the CPU, and `cold` has only the CPU."""
    with Processes(tmp_path_factory.mktemp("fleet")) as processes:
        first = ZmqEngine()
        port = int(first.events.rpartition(":")[2])
        engines = {"dp/0": first, "dp/1": ZmqEngine(f"tcp://127.0.0.1:{port + 1}")}
        engines |= {"tiers": ZmqEngine(), "cold": ZmqEngine()}
        bus = free_endpoint()
        others = (worker(engines[name], name) for name in ("tiers", "cold"))
        processes.bridge(bus, worker(first, "dp", ranks=2, instance_id=7), *others)
        router = Router(processes, bus=bus)
        salted = stored([8], C, extra_keys=[["s"]])
        adapted = stored([9], C, lora_name="sql", extra_keys=[["sql"]])
        batches = {
            "dp/0": batch(stored([1], A), salted, adapted, stored([10], C, **IMAGE)),
            "dp/1": batch(stored([1, 2, 3], A + B + C), rank=1),
            "tiers": batch(stored([1, 2], A + B), stored([1, 2], A + B, medium="CPU"), removed(2)),
            "cold": batch(stored([1], A, medium="CPU")),
        }
        with kvbus.connect(bus) as index:
            for name, engine in engines.items():
                engine.wait_for_subscriber()
                engine.publish(batches[name])
                caught_up(index, name, 1)
            until(lambda: [each["counters"].get("batches") for each in router.workers().values()] == [1] * 4)
            yield router, index
        for engine in engines.values():
            engine.close()


@pytest.fixture
def router(fleet):
    return fleet[0]


def test_query_answers_in_dynamos_shape_and_counts_the_last_token(router):
    assert router.post("/query", model_name=MODEL, token_ids=A + B + C, tenant_id="ignored").json == {
        "scores": {"7": {"0": 16, "1": 48}, "tiers": {"0": 16}},
        "frequencies": [],
        "instances": {
            "7": {"longest_matched": 48, "gpu": 48, "dp": {"0": 16, "1": 48}, "cpu": 48, "disk": 48},
            "tiers": {"longest_matched": 32, "gpu": 16, "dp": {"0": 16}, "cpu": 32, "disk": 32},
            "cold": {"longest_matched": 16, "gpu": 0, "dp": {}, "cpu": 16, "disk": 16},
        },
    }


def test_no_match_is_a_200_with_no_instances(router):
    reply = router.post("/query", model=MODEL, token_ids=C)
    assert (reply.status, reply.json) == (200, {"scores": {}, "frequencies": [], "instances": {}})


@pytest.mark.parametrize(
    ("tokens", "fields", "scope"),
    [
        (A + B + C, {}, {}),
        (C + END, {"cache_salt": "s"}, {"salt": "s"}),
        (C + END, {"lora_name": "sql"}, {"adapter": "sql"}),
        (C + END, {"media": [{"id": "cat", "offset": 3}]}, {"media": [kvbus.Media("cat", 3)]}),
    ],
)
def test_tokens_and_hashes_get_the_librarys_answers(fleet, tokens, fields, scope):
    router, index = fleet
    expected = {
        name: {"tokens": tiers.remote, **tiers._asdict(), "accuracy": index.workers()[name].accuracy}
        for name, tiers in index.match_by_tier(tokens, MODEL, **scope).items()
    }
    assert expected
    assert router.post("/match", model=MODEL, token_ids=tokens, **fields).json == expected
    explained = {name: asdict(why) for name, why in index.explain(tokens, MODEL, **scope).items()}
    assert router.post("/explain", model=MODEL, token_ids=tokens, **fields).json == explained

    scores = router.post("/query", model=MODEL, token_ids=tokens, **fields).json
    hashes = kvbus.block_hashes(tokens, 16, MODEL, **scope)
    for spelt in (hashes, [f"{each:016x}" for each in hashes]):
        ask = {"model": MODEL, "hashes": spelt, "block_size": 16}
        assert router.post("/match", **ask, length=len(tokens)).json == expected
        assert router.post("/query", **ask).json == scores


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/query", b'{"model": ', 400, "not JSON"),
        ("/query", b"", 400, "not JSON"),
        ("/query", b'{"model": "\xff"}', 400, "UTF-8"),
        ("/query", b'{"x": ' + b"[" * 100_000, 400, "not JSON"),
        ("/query", b"[]", 422, "object"),
        ("/query", {"token_ids": "text"}, 422, "token_ids"),
        ("/query", {"token_ids": [1, -1]}, 422, "token_ids[1]"),
        ("/query", {"token_ids": [2**32]}, 422, "token_ids[0]"),
        ("/query", {"token_ids": [1], "model": None}, 422, "`model`"),
        ("/query", {"token_ids": [1], "model": "other"}, 404, f"the models are: {MODEL}"),
        ("/query", {}, 422, "token_ids"),
        ("/query", {"block_hashes": [-5]}, 400, "Dynamo's block hashes"),
        ("/query_by_hash", {"block_hashes": [5]}, 400, "Dynamo's block hashes"),
        ("/match", {"token_ids": [1], "salt": "s"}, 422, "salt"),
        ("/match", {"token_ids": [1], "media": [{"id": i, "offset": 0} for i in "ab"]}, 422, "media"),
        ("/match", {"hashes": [1]}, 422, "block_size"),
        ("/match", {"hashes": ["xyz"], "block_size": 16}, 422, "hashes[0]"),
        ("/match", {"hashes": [2**64], "block_size": 16}, 422, "hashes"),
        ("/match", {"hashes": [1], "block_size": 16, "length": 32}, 422, "length"),
        ("/match", {"hashes": [1], "block_size": 16, "cache_salt": "s"}, 422, "`cache_salt`"),
        ("/reservations", {"token_ids": [1], "worker": "other"}, 404, "`worker`"),
        ("/reservations", {"token_ids": [1], "id": "a\n"}, 422, "$.id"),
        ("/explain", {"hashes": [1], "block_size": 16}, 422, "token_ids"),
        ("/select", {"token_ids": [1], "role": "other"}, 422, "role"),
        ("/select", {"token_ids": [1], "role": "decode"}, 503, "no decode worker"),
        ("/drain", b'{"worker": "other"}', 404, "/workers"),
        ("/other", {}, 404, "/openapi.json"),
        ("/workers", {}, 405, "use GET or HEAD"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_json_error_that_names_the_cause(router, path, body, status, words):
    reply = router.call("POST", path, {"model": MODEL} | body if isinstance(body, dict) else body)
    assert reply.status == status
    assert words in reply.json["error"]


def test_a_million_tokens_fit_and_a_larger_body_is_refused_unread(router):
    assert router.post("/match", model=MODEL, token_ids=A + [2**32 - 1] * 1_050_000).json["cold"]["cpu"] == 16
    reply = router.call("POST", "/query", b"{", **{"Content-Length": str(1 << 30)})
    assert (reply.status, "32 MiB" in reply.json["error"]) == (413, True)
    swollen = gzip.compress(b" " * (33 << 20), 1)
    assert router.call("POST", "/query", swollen, **{"Content-Encoding": "gzip"}).status == 413


def test_head_and_a_wrong_method_are_answered_as_http_asks(router):
    assert router.call("HEAD", "/health").status == 200
    assert router.get("/query").headers["Allow"] == "POST"
    assert router.metric("request_seconds_count", route="other", status="405") >= 1


def test_broken_http_is_refused_and_not_logged(router):
    for header in ({"Content-Length": "many"}, {"Content-Encoding": "gzip"}):
        assert router.call("POST", "/query", {"cache_salt": "hush-hush"}, **header).status == 400
    assert "Traceback" not in router.process.log


def test_a_body_saved_with_a_bom_and_crlf_is_read(router):
    text = json.dumps({"model": MODEL, "token_ids": A + END}, indent=1).replace("\n", "\r\n")
    assert len(router.call("POST", "/match", text.encode("utf-8-sig")).json) == 4


def test_answers_fit_the_openapi_document(router):
    document, prompt = router.get("/openapi.json").json, {"model": MODEL, "token_ids": A + B + END}

    def check(value, holder):
        schema = holder["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    for path in ("/query", "/match", "/explain", "/select"):
        operation = document["paths"][path]["post"]
        check(prompt, operation["requestBody"])
        check(router.post(path, **prompt).json, operation["responses"]["200"])
        check(router.post(path).json, operation["responses"]["default"])
        with pytest.raises(jsonschema.ValidationError):
            check(prompt | {"token_ids": [-1]}, operation["requestBody"])
    check(router.workers(), document["paths"]["/workers"]["get"]["responses"]["200"])


def test_a_token_guards_every_route_but_the_probes_and_the_empty_page_and_no_worker_is_a_503(processes):
    router = Router(processes, env={"KVBUS_ROUTER_TOKEN": "sesame"})
    assert [router.get(path).status for path in ("/health", "/ready")] == [200, 503]
    paths = router.call("GET", "/openapi.json", **{"X-Kvbus-Token": "sesame"}).json["paths"]
    for router.headers in ({}, {"X-Kvbus-Token": "s\xe9same"}, {"Authorization": "Basic sesame"}):
        for path in paths.keys() - {"/health", "/ready", "/ui", "/ui/", "/ui/plotly.min.js"}:
            assert router.call(next(iter(paths[path])).upper(), path.replace("{id}", "1")).status == 401
    router.headers = {"X-Kvbus-Token": "sesame"}
    assert router.post("/query", model=MODEL, token_ids=A).status == router.complete().status == 503


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--bus nowhere", "--bus"),
        ("--policy kvv", "did you mean `kv`"),
        ("--set gues_seconds=1", "did you mean `guess_seconds`"),
        ("--set overlap_credit=high", "overlap_credit"),
        ("--timeout nan", "--timeout"),
        ("--prefer-local", "--tokenizer"),
        ("--bus {bus} --port {port}", "cannot listen"),
    ],
)
def test_bad_arguments_are_refused_in_words(router, arguments, words):
    done = command("router", *arguments.format(port=router.port, bus=router.bus).split())
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
