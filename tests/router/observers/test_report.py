"""GET /report, and the same figures in the metrics, the access log and the trace."""

import json
from random import Random

import grpc
import pytest
from msgspec.structs import replace

from harness.waiting import until
from kvbus.base.errors import KvbusError
from kvbus.replay.config import make_spec
from kvbus.replay.runner import replay, report_of_trace
from support.picker import Picker, Stream
from support.rig import MODEL
from support.router import Router
from support.serving import BLOCK, ROOMY

RULES = "Be kind. " * 20


def text(seed):
    return Random(seed).randbytes(100).hex()


def chat(system, *contents):
    messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]
    return {"model": MODEL, "messages": [{"role": "system", "content": system}, *messages]}


def report_after(router, requests):
    until(lambda: router.get("/report").json["requests"] == requests)
    return router.get("/report").json


def test_every_request_counts_and_all_outputs_agree(front, api_server, tmp_path):
    log = tmp_path / "access.log"
    router = front([api_server()], "--access-log", log, "--tenant-header", "X-Tenant")
    router.headers = {"X-Tenant": "<b>voilà".encode()}
    turns = [text(n) for n in range(5)]
    for body in (
        chat(f"9:00 {RULES}", turns[0]),
        chat(f"9:00 {RULES}", *turns[:3]),
        chat(f"9:01 {RULES}", *turns),
    ):
        assert b"usage" not in router.post("/v1/chat/completions", **body, stream=True).raw
    stored = router.post("/v1/responses", model=MODEL, input=text("stored")).json
    follow_up = router.post(
        "/v1/responses", model=MODEL, input="Go on.", previous_response_id=stored["id"]
    ).json
    assert router.complete(model="unknown").status == 404
    report = report_after(router, 5)
    until(lambda: log.read_text().count("\n") == 6)
    *lines, refused = map(json.loads, log.read_text().splitlines())

    assert report["prompt_tokens"] == sum(line["prompt_tokens"] for line in lines)
    assert report["cached_tokens"] == sum(line["reported_tokens"] for line in lines) > 0
    assert sum(report["misses"].values()) == report["prompt_tokens"] - report["cached_tokens"]
    for cause, tokens in report["misses"].items():
        assert tokens == sum(line["misses"].get(cause, 0) for line in lines)
        assert tokens == router.metric("missed_tokens_total", model=MODEL, cause=cause)
    assert lines[2]["change"] == {"part": "system", "message": None, "offset": 0}
    assert lines[2]["misses"]["changed_prompt"] == lines[1]["prompt_tokens"]
    assert lines[4]["misses"] == {"unknown": follow_up["usage"]["input_tokens"] - lines[4]["reported_tokens"]}
    assert refused["misses"] is None
    assert [(each["tenant"], each["part"]) for each in report["changes"]] == [("<b>voilà", "system")]
    assert lines[0]["tenant"] == "<b>voilà"
    for (totals,) in (report[key].values() for key in ("models", "workers", "tenants")):
        assert totals["misses"] == report["misses"]


def test_a_picker_that_sees_no_usage_counts_its_prediction_and_says_so(processes, server):
    engine, body = server(), {"model": MODEL, "prompt": text(1)}
    picker = Picker(processes, f"vllm={engine.url}", "--plaintext").wait_for(1)
    engine.cache(list(text(1).encode()), body, 0)
    until(lambda: any(each["counters"].get("stored_tokens") for each in picker.workers().values()))
    with grpc.insecure_channel(picker.address) as channel:
        for status in (500, 200):
            with Stream(channel) as stream:
                stream.post(body)
                stream.respond(status)
    report = report_after(picker, 1)
    assert (report["prompt_tokens"], report["cached_tokens"], report["predicted_requests"]) == (200, 192, 1)
    assert "prediction" in report["notes"][0]


def test_two_routers_traces_join_and_replay_on_the_recorded_fleet(processes, front, server, tmp_path):
    engine = server(engine=replace(ROOMY, blocks=40))
    engine.routes["/metrics"] = lambda: engine.simulated.page("/metrics")
    (folder := tmp_path / "traces").mkdir()
    first = front([engine], "--trace", folder / "a.jsonl")
    routers = [first, Router(processes, "--trace", folder / "b.jsonl", bus=first.bus).wait_for(1)]
    until(lambda: all(each.get("/report").json["capacity_tokens"] for each in routers))
    random, cached = Random(0), 0
    for number in range(30):
        usage = routers[number % 2].complete(text(random.randrange(5))).json["usage"]
        cached += usage["prompt_tokens_details"]["cached_tokens"]
    until(lambda: all(path.read_text().count("\n") == 15 for path in folder.iterdir()))

    recorded = report_of_trace(folder, pytest.fail)
    assert (recorded.cached_tokens, recorded.routers, recorded.source) == (cached, 2, "trace")
    assert (
        recorded.misses["evicted"]
        == sum(each.get("/report").json["misses"]["evicted"] for each in routers)
        > 0
    )
    table = {"trace": str(folder), "policies": "kv", "traffic": {"concurrency": 1}}
    replayed = replay(make_spec(table), warn=pytest.fail)["kv"].report
    assert replayed.cached_tokens == cached
    assert replayed.capacity_tokens == recorded.capacity_tokens == pytest.approx(40 * BLOCK, abs=BLOCK)
    assert make_spec(table | {"workers": 3, "engine": {"block_size": 8}}).pools == {
        "aggregated": [[recorded.capacity_tokens // 8]] * 3
    }

    other = folder / "b.jsonl"
    other.write_text(
        other.read_text().replace('"prompt_tokens":200', '"prompt_tokens":200.0')
    )  # as pandas may
    assert "200.0" in other.read_text()
    assert report_of_trace(folder, pytest.fail) == recorded
    assert make_spec(table).routers.count == 2

    other.write_text(other.read_text().replace('"key":"', '"key":"another'))
    with pytest.raises(KvbusError, match="same KVBUS_SECRET"):
        replay(make_spec(table))
