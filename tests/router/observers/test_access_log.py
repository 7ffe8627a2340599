"""Every front end gives its requests to the same observers."""

import asyncio
import json
import re
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from aiohttp import web

from harness.ports import free_endpoint
from harness.waiting import PATIENCE, until, until_async
from kvbus import Refused
from kvbus import Router as LibraryRouter
from support.picker import Picker, Stream
from support.rig import MODEL
from support.router import Router

ALERTS = Path(__file__).parents[3] / "deploy/prometheus/alerts.yml"


TEXT = "a private prompt that is long enough to fill some blocks"
USAGE = {"prompt_tokens": len(TEXT), "prompt_tokens_details": {"cached_tokens": 0}, "completion_tokens": 2}
ANSWER = json.dumps({"usage": USAGE}).encode()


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


def lines_of(path, count):
    until(lambda: path.read_text().count("\n") == count, path.read_text)
    return [json.loads(line) for line in path.read_text().splitlines()]


def through_the_proxy(processes, engine, log, trace):
    router = Router(processes, f"vllm={engine.url}", "--access-log", log, "--trace", trace).wait_for(1)
    assert router.complete(TEXT).headers["X-Request-Id"] == engine.seen[0].headers["X-Request-Id"]
    router.complete(TEXT, model="unknown")
    return engine.seen[0].headers["X-Request-Id"], router.metric("proxied_total", outcome="answered")


def through_the_picker(processes, engine, log, trace):
    flags = "--plaintext", "--access-log", log, "--trace", trace
    picker = Picker(processes, f"vllm={engine.url}", *flags).wait_for(1)
    with grpc.insecure_channel(picker.address) as channel:
        with Stream(channel, response_mode="FULL_DUPLEX_STREAMED") as stream:
            for_engine = stream.post({"model": MODEL, "prompt": TEXT}).headers["x-request-id"]
            assert stream.respond().headers["x-request-id"] == for_engine
            stream.send(response_body={"body": ANSWER, "end_of_stream": True})
            stream.reply()
        with Stream(channel) as stream:
            stream.post({"model": "unknown", "prompt": TEXT})
    return for_engine, picker.metric("proxied_total", outcome="answered")


def through_the_library(processes, engine, log, trace):
    processes.bridge(bus := free_endpoint(), {"engine": "vllm", "url": engine.url})

    async def run():
        async with LibraryRouter(bus, access_log=log, trace=trace, tokenize_timeout=PATIENCE) as router:
            await until_async(router.index.workers)
            with await router.lease("/v1/completions", {"model": MODEL, "prompt": TEXT}) as lease:
                lease.responded(200)
                lease.received(ANSWER)
            with pytest.raises(Refused):
                await router.lease("/v1/completions", {"model": "unknown", "prompt": TEXT})
            labels = {"worker": engine.name, "outcome": "answered"}
            return lease.headers["X-Request-Id"], router.metrics.get_sample_value(
                "kvbus_router_proxied_total", labels
            )

    return asyncio.run(run())


@pytest.mark.parametrize("send_two_requests", [through_the_proxy, through_the_picker, through_the_library])
def test_every_front_end_has_the_access_log_the_trace_and_the_metrics(
    processes, server, tmp_path, send_two_requests
):
    engine, log, trace = server(), tmp_path / "access.log", tmp_path / "trace.jsonl"
    request_id, answered = send_two_requests(processes, engine, log, trace)
    served, refused = lines_of(log, 2)
    expected = {
        "id": request_id,
        "route": "/v1/completions",
        "status": 200,
        "model": MODEL,
        "worker": engine.name,
        "tries": 1,
        "outcome": "answered",
        "prompt_tokens": len(TEXT),
        "predicted_tokens": 0,
        "reported_tokens": 0,
    }
    assert {key: served[key] for key in expected} == expected
    assert (refused["status"], refused["model"], refused["tries"], answered) == (404, None, 0, 1)
    assert [(line["input_length"], line["output_length"]) for line in lines_of(trace, 1)] == [(len(TEXT), 2)]


def test_a_request_that_is_tried_twice_has_one_line(front, server, tmp_path):
    holder, other = server(), server()
    router = front([holder, other], "--access-log", log := tmp_path / "access.log")
    holder.cache(list(TEXT.encode()), {}, 0)
    router.wait_until_cached({"prompt": TEXT})
    holder.fault = 429
    assert router.complete(TEXT).status == 200
    assert [(line["tries"], line["worker"], line["status"]) for line in lines_of(log, 1)] == [
        (2, other.name, 200)
    ]


async def test_a_programs_log_and_trace_show_how_each_lease_really_ended(processes, server, tmp_path):
    log, trace = tmp_path / "access.log", tmp_path / "trace.jsonl"
    processes.bridge(bus := free_endpoint(), {"engine": "vllm", "url": server().url})
    async with LibraryRouter(bus, access_log=log, trace=trace, tokenize_timeout=PATIENCE) as router:
        await until_async(router.index.workers)

        async def accepted():
            lease = await router.lease("/v1/completions", {"model": MODEL, "prompt": TEXT})
            lease.responded(200)
            return lease

        with pytest.raises(ConnectionResetError), await accepted():
            raise ConnectionResetError
        (whole := await accepted()).end()
        with pytest.raises(Refused):
            await whole.retry()
        await accepted()  # and dropped
        await until_async(lambda: log.read_text().count("\n") == 3)
    endings = [(line["status"], line["outcome"]) for line in lines_of(log, 3)]
    assert endings == [(200, "abandoned"), (200, "answered"), (200, "abandoned")]
    assert len(trace.read_text().splitlines()) == 1


def test_a_client_that_hangs_up_at_the_last_event_has_had_its_answer(front, server, tmp_path):
    engine, log = server(), tmp_path / "access.jsonl"
    router = front([engine], "--access-log", log)

    async def never_ending(request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for name, usage in (("created", None), ("completed", {"input_tokens": 7})):
            await response.write(f"event: response.{name}\ndata: {json.dumps({'usage': usage})}\n\n".encode())
        await asyncio.Event().wait()

    engine._answer = never_ending
    connection = router.send("POST", "/v1/responses", {"input": "hi", "stream": True})
    with closing(connection), connection.getresponse() as response:
        next(line for line in response if b"input_tokens" in line)
    line = json.loads(until(log.read_text))
    assert (line["outcome"], line["prompt_tokens"]) == ("answered", 7)
