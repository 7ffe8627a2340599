"""A client of the router's HTTP routes, written to the docs of 455d372. It is never updated.

Its arguments are the URL of a router before the Keepsake fleet, and the path of that router's access log.
"""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import kvbus

ROUTER, ACCESS_LOG = sys.argv[1:]
MODEL = "org/model"
CLIENT = {"Authorization": "Bearer first-key"}
OPERATOR = {"X-Kvbus-Token": "sesame"}
PROMPT = "a client's own prompt, which just about fills three blocks"
QUERY = {"model": MODEL, "token_ids": list(PROMPT.encode())}


def call(path, body=None, headers=OPERATOR, method=None):
    data = None if body is None else json.dumps(body).encode()
    request = Request(ROUTER + path, data, {"Content-Type": "application/json"} | headers, method=method)
    try:
        reply = urlopen(request, timeout=30)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        reply.text = reply.read().decode()
    return reply


def answer(*arguments, **options):
    reply = call(*arguments, **options)
    assert reply.status in (200, 201), reply.text
    return json.loads(reply.text)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def clients_routes():
    request = {"model": MODEL, "prompt": PROMPT}
    assert MODEL in [card["id"] for card in answer("/v1/models", headers=CLIENT)["data"]]
    first = call("/v1/completions", request, CLIENT)
    worker = first.headers["X-Kvbus-Worker"]
    assert (json.loads(first.text)["engine"], first.headers["X-Kvbus-Predicted-Tokens"]) == (worker, "0")
    eventually(lambda: answer("/match", QUERY).get(worker, {}).get("tokens") == 48)

    second = call("/v1/completions", request, {"X-Api-Key": "second-key", "X-Request-Id": "mine"})
    assert (second.headers["X-Kvbus-Predicted-Tokens"], second.headers["X-Request-Id"]) == ("48", "mine")
    [line] = eventually(
        lambda: [each for each in Path(ACCESS_LOG).read_text().splitlines() if "mine" in each]
    )
    logged = json.loads(line)
    expected = {"id": "mine", "method": "POST", "route": "/v1/completions", "status": 200, "model": MODEL}
    expected |= {"worker": worker, "tries": 1, "outcome": "answered", "prompt_tokens": len(PROMPT)}
    assert logged.items() >= (expected | {"predicted_tokens": 48, "reported_tokens": 48}).items(), logged
    assert logged.keys() >= {"time", "tokenize_seconds", "first_token_seconds", "seconds"}

    assert call("/v1/completions", request, {"Authorization": "Bearer # the search team"}).status == 401
    assert call("/workers", headers=CLIENT).status == 401
    unknown = call("/v1/completions", request | {"model": "absent"}, CLIENT)
    assert unknown.status == 404 and json.loads(unknown.text)["error"]["message"]
    return worker


def queries(worker):
    assert answer("/match", QUERY)[worker].items() >= {"tokens": 48, "gpu": 48, "accuracy": "exact"}.items()
    assert answer("/explain", QUERY)[worker].keys() >= {"tokens", "accuracy", "reason"}
    assert answer("/query", {"model_name": MODEL, "token_ids": QUERY["token_ids"]})["scores"][worker] == {
        "0": 48
    }
    hashes = kvbus.block_hashes(QUERY["token_ids"], 16, MODEL)
    by_hash = {"model": MODEL, "hashes": hashes, "block_size": 16, "length": len(PROMPT)}
    assert answer("/match", by_hash)[worker]["tokens"] == 48
    chosen = answer("/select", QUERY)
    assert chosen.keys() >= {"worker", "url", "headers"}
    assert (chosen["cached_tokens"], chosen["prefill_tokens"]) == (48, len(PROMPT) - 48)
    assert call("/match", {"model": MODEL, "token_ids": "text"}).status == 422


def reservations_and_drains():
    def status():
        return answer("/workers")["a"]

    assert status().keys() >= {"state", "healthy", "drained", "asleep", "load", "engine_load"}
    assert answer("/reservations", QUERY | {"id": "r1", "worker": "a"})["id"] == "r1"
    assert call("/reservations", QUERY | {"id": "r1"}).status == 409
    eventually(lambda: status()["load"]["requests"] == 1)
    assert call("/reservations/r1/prefill_complete", method="POST").status < 300
    assert call("/reservations/r1", method="DELETE").status < 300
    assert call("/reservations/r1", method="DELETE").status == 404

    answer("/drain", {"worker": "a"})
    assert status()["drained"] and answer("/select", QUERY)["worker"] == "b"
    answer("/drain", {"worker": "a", "drained": False})
    assert not status()["drained"]


def retry(worker):
    request = {"model": MODEL, "prompt": PROMPT, "busy": worker}
    assert answer("/v1/completions", request, CLIENT)["engine"] != worker


def monitoring():
    assert call("/health", headers={}).status == call("/ready", headers={}).status == 200
    assert "/ponder" in answer("/openapi.json")["paths"]
    metrics = call("/metrics").text
    for sample in (
        'retries_total{result="sent"}',
        'proxied_total{outcome="busy",worker=',
        'comparisons_total{verdict="agrees",worker=',
        'request_seconds_count{route="/v1/completions",status="200"}',
        'first_token_seconds_count{model="org/model",streamed=',
        'tokenize_seconds_count{model="org/model"}',
        'worker_usable{accuracy="exact",state="live",worker="a"} 1',
    ):
        assert f"kvbus_router_{sample}" in metrics, sample


warm_worker = clients_routes()
queries(warm_worker)
reservations_and_drains()
retry(warm_worker)
monitoring()
