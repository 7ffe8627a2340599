"""Programs and plugins that were written to the docs of 455d372 work, unchanged, with today's code."""

import json
import os
import subprocess
import sys
import tomllib
from urllib.error import HTTPError

import pytest
from stored_data.folders import HOME

from compatibility import RELEASES
from compatibility.keepsake import ENVIRONMENT, PROGRAMS, Router, fleet
from harness.ports import free_endpoint
from harness.processes import Processes, kvbus
from harness.waiting import until

PREDICTION = "X-Kvbus-Predicted-Tokens"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """A router with its own bridge, before the Keepsake fleet."""
    with fleet() as engines, Processes(tmp_path_factory.mktemp("fleet")) as processes:
        yield Router(processes, free_endpoint(), *engines, "--api-keys", HOME / "455d372/api-keys")


def run(program, *arguments):
    command = [sys.executable, PROGRAMS / program, *arguments]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=100).returncode


def test_a_consumer_follows_the_fleet(router):
    assert run("consumer.py", router.bus) == 0


def test_a_program_on_the_router_class_gets_leases(router):
    assert run("embedded_router.py", router.bus) == 0


def test_a_program_on_the_selector_queues_and_books():
    assert run("queueing.py") == 0


def test_a_client_uses_the_http_routes_with_the_keys_of_a_released_file(router):
    assert run("http_client.py", router.url, router.access_log) == 0


def test_the_router_and_its_bridge_have_the_documented_metrics(router):
    documented = tomllib.loads((RELEASES / "455d372/documented.toml").read_text())["metrics"]
    page = router.get("/metrics")
    names = [f"{prefix}_{name}" for prefix, names in documented.items() for name in names.split()]
    assert [name for name in names if f"# TYPE {name} " not in page] == []


@pytest.mark.parametrize(
    ("path", "field", "api"),
    [
        ("/v1/completions", "prompt", "completions"),
        ("/v1/completions", "ids", "completions"),
        ("/v1/chat/completions", "messages", "chat"),
        ("/v1/messages", "messages", "messages"),
    ],
)
def test_a_dialect_gives_the_tokens_and_names_the_adapter(router, path, field, api):
    text = f"{api} in {field}".ljust(50, ".")
    tokens = list(text.encode())
    prompts = {"prompt": text, "ids": tokens, "messages": [{"role": "user", "content": text}]}
    request = {"model": "org/model:sql", "prompt": "", field: prompts[field]}
    headers, answer = router.post(path, **request)
    assert headers[PREDICTION] == "0"
    assert answer["request"].items() >= {"model": "org/model", "charm": "sql", "api": api}.items()

    until(lambda: router.post("/match", model="org/model", token_ids=tokens, lora_name="sql")[1])
    headers, answer = router.post(path, **request)
    assert (headers[PREDICTION], answer["usage"]["kept"]) == ("48", 48)


def test_a_dialect_sends_a_request_and_its_own_route_by_load(router):
    assert PREDICTION not in router.post("/v1/completions", model="org/model", prompt="Hi", fresh=True)[0]
    assert router.post("/ponder", model="org/model")[1]["request"]["model"] == "org/model"
    assert 'untokenized_total{engine="keepsake",reason="unpredictable"}' in router.get("/metrics")


def test_a_hand_off_joins_the_prefill_and_the_decode_worker(router):
    def complete(prompt, **fields):
        return router.post(
            "/v1/completions", {"X-Ticket": "forged"}, model="org/split", prompt=prompt, **fields
        )

    headers, answer = complete("split", ticket="forged")
    assert (headers["X-Kvbus-Prefill-Worker"], headers["X-Kvbus-Worker"]) == ("p", "d")
    assert headers["X-Kvbus-Prefill-Cached-Tokens"] == "0"
    assert answer["request"]["ticket"] == answer["x_ticket"] == "from p at dock 7"
    until(lambda: 'hand_offs_total{prefill_worker="p",result="done",worker="d"}' in router.get("/metrics"))

    assert complete("one token", max_tokens=1)[1] == {"finished": "early"}

    headers, answer = complete("alone", ticket="forged", whole=True)
    assert (answer["engine"], answer["x_ticket"], answer["request"].get("ticket")) == ("d", None, None)
    with pytest.raises(HTTPError, match="422"):
        complete("nowhere", whole="never")


def test_a_policy_chooses_in_the_router(router, processes):
    avoiding = Router(processes, router.bus, "--policy", "warmest", "--set", "avoid=a")
    answers = [avoiding.post("/v1/completions", model="org/model", prompt=f"{n}")[1] for n in range(4)]
    assert [answer["engine"] for answer in answers] == ["b"] * 4


def test_a_policy_chooses_in_a_replay():
    flags = "--policy", "warmest", "--policy", "round_robin", "--set", "traffic.requests=60", "--seed", 1
    done = kvbus("replay", "--json", *flags, env=os.environ | ENVIRONMENT)
    summaries = json.loads(done.stdout)
    assert summaries["warmest"]["reuse"] > summaries["round_robin"]["reuse"]
