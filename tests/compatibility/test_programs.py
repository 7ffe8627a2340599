"""Programs and plugins that were written to the docs of 455d372 work, unchanged, with today's code."""

import json
import os
import subprocess
import sys
import tomllib
from functools import partial

import pytest
from stored_data.folders import HOME

from compatibility import RELEASES
from compatibility.keepsake import ENVIRONMENT, PROGRAMS, KeepsakeRouter, fleet
from harness.processes import Processes, kvbus
from harness.waiting import until
from kvbus.router.server.keys_file import ClientKeys
from kvbus.upstream.tenant import Tenant

PREDICTION = "X-Kvbus-Predicted-Tokens"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """A router with its own bridge, before the Keepsake fleet."""
    with fleet() as engines, Processes(tmp_path_factory.mktemp("fleet")) as processes:
        # As the changelog says, keys that share a cache now need one tenant's name.
        released = (HOME / "455d372/api-keys").read_bytes()
        (keys := processes.folder / "api-keys").write_bytes(released.replace(b"-key", b"-key tenant=search"))
        yield KeepsakeRouter(processes, *engines, "--api-keys", keys)


def run(program, *arguments):
    command = [sys.executable, PROGRAMS / program, *arguments]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=100).returncode


def test_a_consumer_follows_the_fleet(router):
    assert run("consumer.py", router.bus) == 0


def test_a_program_on_the_router_class_gets_leases(router):
    assert run("embedded_router.py", router.bus) == 0


def test_a_program_on_the_selector_queues_and_books():
    assert run("queueing.py") == 0


def test_a_client_uses_the_http_routes_once_its_cache_queries_name_its_tenant(router, tmp_path):
    """That is the changelog's upgrade step, and the only change to the program."""
    salt = Tenant("search", b"").salt(None)
    program = (PROGRAMS / "http_client.py").read_text()
    program = program.replace(', "token_ids": list', ', "tenant": "search", "token_ids": list')
    program = program.replace('{"model_name": MODEL,', '{"model_name": MODEL, "tenant": "search",')
    program = program.replace("16, MODEL)", f"16, MODEL, salt={salt!r})")
    (upgraded := tmp_path / "http_client.py").write_text(program)
    assert run(upgraded, router.url, router.access_log) == 0


def test_each_key_of_a_released_file_is_a_tenant():
    keys = ClientKeys(HOME / "455d372/api-keys")
    assert len({keys.tenant_of("first-key"), keys.tenant_of("second-key"), None}) == 3


def test_the_router_and_its_bridge_have_the_documented_metrics(router):
    documented = tomllib.loads((RELEASES / "455d372/documented.toml").read_text())["metrics"]
    page = router.get("/metrics").raw.decode()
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
    reply = router.served(path, **request)
    assert reply.headers[PREDICTION] == "0"
    assert reply.json["request"].items() >= {"model": "org/model", "charm": "sql", "api": api}.items()
    until(lambda: router.served("/match", model="org/model", token_ids=tokens, lora_name="sql").json)
    reply = router.served(path, **request)
    assert (reply.headers[PREDICTION], reply.json["usage"]["kept"]) == ("48", 48)


def test_a_dialect_sends_a_request_and_its_own_route_by_load(router):
    assert (
        PREDICTION not in router.served("/v1/completions", model="org/model", prompt="Hi", fresh=True).headers
    )
    assert router.served("/ponder", model="org/model").json["request"]["model"] == "org/model"
    assert b'untokenized_total{engine="keepsake",reason="unpredictable"}' in router.get("/metrics").raw


def test_a_hand_off_joins_the_prefill_and_the_decode_worker(router, monkeypatch):
    monkeypatch.setitem(router.headers, "X-Ticket", "forged")
    complete = partial(router.served, "/v1/completions", model="org/split")
    reply = complete(prompt="split", ticket="forged")
    assert (reply.headers["X-Kvbus-Prefill-Worker"], reply.headers["X-Kvbus-Worker"]) == ("p", "d")
    assert reply.headers["X-Kvbus-Prefill-Cached-Tokens"] == "0"
    assert reply.json["request"]["ticket"] == reply.json["x_ticket"] == "from p at dock 7"
    until(
        lambda: b'hand_offs_total{prefill_worker="p",result="done",worker="d"}' in router.get("/metrics").raw
    )

    assert complete(prompt="one token", max_tokens=1).json == {"finished": "early"}
    answer = complete(prompt="alone", ticket="forged", whole=True).json
    assert (answer["engine"], answer["x_ticket"], answer["request"].get("ticket")) == ("d", None, None)
    assert router.complete("nowhere", model="org/split", whole="never").status == 422


def test_a_policy_chooses_in_the_router(router, processes):
    avoiding = KeepsakeRouter(processes, "--policy", "warmest", "--set", "avoid=a", bus=router.bus)
    answers = [avoiding.served("/v1/completions", model="org/model", prompt=f"{n}").json for n in range(4)]
    assert [answer["engine"] for answer in answers] == ["b"] * 4


def test_a_policy_chooses_in_a_replay():
    flags = "--policy", "warmest", "--policy", "round_robin", "--set", "traffic.requests=60", "--seed", 1
    done = kvbus("replay", "--json", *flags, env=os.environ | ENVIRONMENT)
    summaries = json.loads(done.stdout)
    assert summaries["warmest"]["reuse"] > summaries["round_robin"]["reuse"]
