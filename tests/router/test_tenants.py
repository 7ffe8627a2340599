"""Tenants are kept apart in the engines' caches and among their stored responses."""

import asyncio
import json
import re

import grpc
import pytest

import kvbus
from harness.ports import free_endpoint
from harness.waiting import until, until_async
from kvbus.router.context import RequestContext
from kvbus.router.tenant_names import Tenants
from kvbus.upstream.tenant import Tenant
from support.api_server import ApiServer
from support.picker import Picker, Stream
from support.rig import MODEL
from support.router import Router
from support.serving import tokenize

SECRET = {"KVBUS_SECRET": "the fleet's secret"}
KEYS = "orchard-1 tenant=orchard\norchard-2 tenant=orchard\nquarry\n"


class Fleet:
    """One engine and its bridge, and two routers whose only flag is the keys file, apart from a log."""

    def __init__(self, processes, engine):
        self.engine = engine
        self.bus = free_endpoint()
        self.log = processes.folder / "access.jsonl"
        (keys := processes.folder / "keys").write_text(KEYS)
        flags = "--api-keys", keys
        self.router = Router(
            processes, f"vllm={engine.url}", *flags, "--access-log", self.log, bus=self.bus, env=SECRET
        )
        self.other_router = Router(processes, *flags, bus=self.bus, env=SECRET).wait_for(1)
        self.router.wait_for(1)

    def ask(self, key, path, body=None, *, method="POST", router=None):
        body = body and {"model": MODEL} | body
        return (router or self.router).call(method, path, body, Authorization=f"Bearer {key}")


@pytest.fixture(scope="module")
def fleet(shared_processes):
    engine = ApiServer()
    yield Fleet(shared_processes, engine)
    engine.stop()


def requests_with(text):
    turns = [{"role": "user", "content": text}]
    return {
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": turns},
        "/v1/responses": {"input": f"Responses. {text}"},
        "/v1/messages": {"system": "Messages.", "messages": turns, "max_tokens": 2},
    }


def hit_of(reply):
    assert reply.status == 200, reply.raw
    return int(re.search(rb'"(?:cached|cache_read_input)_tokens": ?(\d+)', reply.raw)[1])


@pytest.mark.parametrize("path", requests_with(""))
def test_a_tenant_hits_its_own_prompts_through_any_key_and_router_and_no_others(fleet, path):
    body = requests_with(f"{path} has the minutes of the board. " * 3)[path]
    assert hit_of(fleet.ask("orchard-1", path, body)) == 0
    salt = fleet.engine.seen[-1].body["cache_salt"]
    assert re.fullmatch("[0-9a-f]{64}", salt)
    assert hit_of(fleet.ask("orchard-2", path, body, router=fleet.other_router)) > 0
    assert hit_of(fleet.ask("orchard-1", path, body | {"cache_salt": "a/b" * 100})) == 0
    assert len(fleet.engine.seen[-1].body["cache_salt"]) == 64
    for fields in ({}, {"cache_salt": "a/b" * 100}, {"cache_salt": salt}):
        stranger = fleet.ask("quarry", path, body | fields)
        assert (hit_of(stranger), stranger.headers["X-Kvbus-Predicted-Tokens"]) == (0, "0")
    until(lambda: int(fleet.ask("orchard-1", path, body).headers["X-Kvbus-Predicted-Tokens"]) > 0)
    assert (
        salt
        not in fleet.log.read_text() + fleet.router.process.log + fleet.router.get("/metrics").raw.decode()
    )


def test_a_body_too_large_to_parse_in_the_router_gets_the_same_salt(fleet):
    salts = set()
    for padding in ("", " " * (2 << 20)):
        assert fleet.ask("quarry", "/v1/embeddings", {"input": "hi", "user": padding}).status == 200
        salts.add(fleet.engine.calls[-1][2].body["cache_salt"])
    assert len(salts) == 1


def test_the_log_names_the_tenant_and_an_operator_can_ask_about_its_cache(fleet):
    body = {"prompt": "a prompt that an operator will ask about"}
    for key in ("orchard-2", "quarry"):
        fleet.ask(key, "/v1/completions", body)
    fleet.router.wait_until_cached(body, tenant="orchard")
    assert fleet.router.post("/match", model=MODEL, token_ids=tokenize(body)).json == {}
    tenants = {json.loads(line)["tenant"] for line in fleet.log.read_text().splitlines()}
    assert "orchard" in tenants
    assert not re.search("orchard-|quarry", fleet.log.read_text())


def test_a_stored_response_is_its_tenants_alone_on_every_router(fleet):
    mine = fleet.ask("orchard-1", "/v1/responses", {"input": "hi"}).json["id"]
    follow_up = {"input": "more", "previous_response_id": mine}
    for router in (fleet.router, fleet.other_router):
        for key, status in (("quarry", 404), ("orchard-2", 200), ("quarry", 404)):
            assert fleet.ask(key, "/v1/responses", follow_up, router=router).status == status
            assert fleet.ask(key, "/v1/responses/input_tokens", follow_up, router=router).status == status
            for method, more in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
                assert (
                    fleet.ask(key, f"/v1/responses/{mine}{more}", method=method, router=router).status
                    == status
                )
    # So many fields leave the id among those that the router does not parse.
    padded = {f"field {number}": " " * 300 for number in range(900)} | {
        "input": " " * (1 << 20),
        "model": MODEL,
    }
    escaped_id = "".join(f"\\u{ord(letter):04x}" for letter in mine)
    raw = f'{json.dumps(padded)[:-1]}, "previous_response_id": "{escaped_id}"}}'
    assert fleet.router.call("POST", "/v1/responses", raw, Authorization="Bearer quarry").status == 422
    assert fleet.ask("quarry", "/v1/responses", {"input": "hi", "request_id": mine}).json["id"] != mine


def test_what_an_engine_would_cache_with_no_salt_is_refused(fleet):
    served = len(fleet.engine.calls), len(fleet.engine.seen)
    refused = fleet.ask("quarry", "/cohere/v2/chat", {"messages": []})
    assert (refused.status, b"--client-route /cohere/v2/chat" in refused.raw) == (403, True)
    assert fleet.ask("quarry", "/v1/responses/compact", {"input": "hi"}).status == 403
    image = {"type": "image_url", "image_url": None, "uuid": "the-other-tenants-image"}
    turns = [{"role": "user", "content": [image]}]
    for path, body in (("/v1/chat/completions", {"messages": turns}), ("/v1/embeddings", {"input": [turns]})):
        assert fleet.ask("quarry", path, body).status == 403
    named = {"token_ids": [1], "features": {"mm_hashes": {"image": ["a hash"]}}}
    assert fleet.ask("quarry", "/inference/v1/generate", named).status == 403
    assert (len(fleet.engine.calls), len(fleet.engine.seen)) == served
    assert fleet.ask("quarry", "/tokenize", {"prompt": "hi"}).status == 200
    assert "cache_salt" not in fleet.engine.tokenized[-1].body


def test_a_clients_hints_do_not_reach_an_aggregated_worker(fleet):
    hint = {"kv_transfer_params": {"remote_kv_source": {"remote_host": "elsewhere.example"}}}
    assert fleet.ask("quarry", "/v1/completions", {"prompt": "hi"} | hint).status == 200
    assert b"elsewhere" not in fleet.engine.seen[-1].raw


def test_a_gateway_and_a_python_program_name_the_tenant_and_get_the_same_salt(fleet, processes):
    body = {"model": MODEL, "prompt": [1, 2, 3]}
    fleet.ask("orchard-1", "/v1/completions", body)
    salt = fleet.engine.seen[-1].body["cache_salt"]
    flags = "--plaintext", "--tenant-header", "X-Team", "--client-route", "/cohere/v2/chat"
    picker = Picker(processes, *flags, bus=fleet.bus, env=SECRET).wait_for(1)

    def pick(headers, path="/v1/completions"):
        with grpc.insecure_channel(picker.address) as channel, Stream(channel) as stream:
            return stream.post(body, path, headers)

    assert (
        pick({"x-team": "orchard"}).json["cache_salt"]
        == salt
        != pick({"x-team": "quarry"}).json["cache_salt"]
    )
    assert pick({"x-team": "orchard"}, "/cohere/v2/chat").json == body
    assert [pick(headers).status for headers in ({}, {"x-team": " "}, {"x-team": "orchard,quarry"})] == [
        403
    ] * 3
    assert pick({"x-team": "orchard", "origin": "https://elsewhere.example"}).status == 403
    assert picker.call("GET", "/workers", **{"X-Forwarded-For": "192.0.2.1"}).status == 403

    async def lease():
        async with kvbus.Router(fleet.bus, secret=SECRET["KVBUS_SECRET"]) as router:
            await until_async(router.index.workers)
            with await router.lease("/v1/completions", body, tenant="orchard") as lease:
                return json.loads(lease.body)["cache_salt"]

    assert asyncio.run(lease()) == salt


def test_a_header_names_a_tenant_only_within_its_keys():
    tenants = Tenants(b"", "X-Team", ())
    requests = [
        RequestContext(route="", tenant=key, headers={"x-team": "search"}) for key in ("a", "b", None)
    ]
    assert [tenants.identify(request).name for request in requests] == ["a/search", "b/search", "search"]


def test_a_salt_depends_on_the_secret_and_names_cannot_run_together():
    salts = [
        Tenant("ab", b"one").salt("c"),
        Tenant("a", b"one").salt("bc"),
        Tenant("abc", b"one").salt(None),
        Tenant("ab", b"two").salt("c"),
    ]
    assert len(set(salts)) == len(salts)


def test_names_that_differ_only_in_a_byte_that_latin_1_takes_for_a_space_get_different_salts():
    def salt(name):
        request = RequestContext(
            route="/v1/completions", headers={"X-Tenant": name.encode().decode("latin-1")}
        )
        return Tenants(b"secret", "X-Tenant", ()).identify(request).salt(None)

    assert salt("voilà") == salt(" voilà\t") != salt("voilÅ")
