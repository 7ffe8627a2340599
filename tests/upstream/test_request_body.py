"""What each engine is sent of a client's request: its hints, its salt and its adapter."""

import asyncio
import json
import math
from itertools import product

import pytest

from kvbus.http.errors import InvalidRequest, UnreadableRequest
from kvbus.plugin.dialect import hints_of
from kvbus.plugin.registry import installed
from kvbus.upstream.apis import APIS, BY_LOAD, LISTED
from kvbus.upstream.offload import Offloader
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.splitting import Splitting
from kvbus.upstream.tenant import Tenant
from kvbus.upstream.tenant_rules import TenantRules
from kvbus.upstream.turns import keyed
from kvbus.upstream.worker import EngineWorker

TENANT = Tenant("orchard", b"")
PEER = {"remote_host": "elsewhere.example"}
TURNS = [{"role": "user", "content": "hi"}]


def worker_of(engine, **fields):
    return EngineWorker(name="w", url="http://w", engine=engine, model="m", **fields)


def read(path, fields, **options):
    body = RequestBody(APIS.get(path, BY_LOAD), json.dumps({"model": "m"} | fields).encode(), path, **options)
    asyncio.run(body.read("application/json", Offloader(large=math.inf)))
    body.resolve(["m"], {"sql": "m"})
    return body


def sent(body, worker):
    return json.loads(b"".join(body.for_worker(worker)))


HINTS = [
    ("vllm", {"kv_transfer_params": {"prompt_token_ids": [9]}, "ec_transfer_params": PEER}, {}),
    ("vllm", {"vllm_xargs": {"kv_transfer_params": PEER, "kept": 1}}, {"vllm_xargs": {"kept": 1}}),
    (
        "vllm",
        {"sampling_params": {"n": 1, "extra_args": {"kv_transfer_params": PEER, "ec_transfer_params": PEER}}},
        {"sampling_params": {"n": 1, "extra_args": {}}},
    ),
    ("sglang", {"kv_hints": PEER, "bootstrap_host": "elsewhere.example", "encoder_urls": ["http://e"]}, {}),
    ("trtllm", {"prompt_token_ids": [9], "kv_hints": PEER, "disaggregated_params": PEER}, {}),
]


@pytest.mark.parametrize(("engine", "hints", "rest"), HINTS)
def test_hints_are_dropped_for_every_role_unless_they_are_let_through_to_aggregated_workers(
    engine, hints, rest
):
    plain = {"model": "m", "messages": TURNS}
    dropping, keeping = (
        read("/v1/chat/completions", plain | hints, keeps_hints=each) for each in (False, True)
    )
    for role in ("aggregated", "prefill", "decode"):
        worker = worker_of(engine, role=role)
        assert sent(dropping, worker) == plain | rest
        assert sent(keeping, worker) == plain | (hints if role == "aggregated" else rest)
    assert [body.reads_cache_on(worker_of(engine)) for body in (dropping, keeping)] == [True, False]
    # A router with no plugin goes by what the bridge has published.
    published = hints_of(installed().engine(engine).dialect)
    assert sent(dropping, worker_of("not-installed", hints=published)) == plain | rest


def test_a_field_that_is_too_large_to_search_for_hints_is_refused():
    body = read("/v1/completions", {"prompt": "hi", "vllm_xargs": {"padding": " " * (2 << 20)}})
    with pytest.raises(InvalidRequest, match="vllm_xargs"):
        body.for_worker(worker_of("vllm"))


@pytest.mark.parametrize(
    ("engine", "release", "path", "is_salted"),
    [
        ("vllm", "", "/v1/chat/completions", True),
        ("vllm", "0.30.0", "/v1/messages", True),
        ("vllm", "0.22.1", "/v1/messages", False),
        ("vllm", "", "/v1/messages", False),
        ("vllm", "0.30.0", "/generative_scoring", False),
        ("vllm", "0.35.0", "/generative_scoring", True),
        ("vllm", "0.35.0", "/v1/audio/transcriptions", False),
        ("sglang", "0.5.15", "/v1/responses", True),
        ("sglang", "0.5.15", "/generate", False),
        ("sglang", "1.0.1", "/generate", True),
        ("sglang", "1.0.1", "/v1/embeddings", False),
        ("trtllm", "", "/v1/chat/completions", True),
        ("trtllm", "", "/v1/completions", False),
        ("trtllm", "", "/v1/responses", False),
        ("not-installed", "", "/v1/chat/completions", False),
    ],
)
def test_a_tenant_may_use_only_a_route_that_keeps_its_salt(engine, release, path, is_salted):
    worker = worker_of(engine, release=release)
    strict, lenient = (TenantRules(TENANT, path, may_share_cache=each) for each in (False, True))
    body = read(path, {}, tenant_rules=lenient)
    assert [rules.allow(body.fields, worker) for rules in (strict, lenient)] == [is_salted, True]
    assert sent(body, worker).get("cache_salt") == (TENANT.salt(None) if is_salted else None)
    named = read(path, {"cache_salt": "another's"}, tenant_rules=lenient)
    assert sent(named, worker)["cache_salt"] == TENANT.salt("another's")


def test_a_listed_route_refuses_json_that_only_the_engine_could_read():
    def read_listed(raw, content_type):
        asyncio.run(RequestBody(LISTED, raw).read(content_type, Offloader(large=math.inf)))

    for raw in (b'{"t": NaN, "kv_transfer_params": {}}', '{"kv_transfer_params": {}}'.encode("utf-16")):
        read_listed(raw, "application/octet-stream")
        with pytest.raises(UnreadableRequest):
            read_listed(raw, "application/json; charset=utf-8")


@pytest.mark.parametrize("padding", ["", " " * (2 << 20)], ids=["small", "large"])
def test_two_tenants_conversations_are_not_taken_for_one(padding):
    def digests(name):
        rules = TenantRules(Tenant(name, b""), "/v1/chat/completions", may_share_cache=False)
        fields = {"messages": TURNS, "user": padding}
        body = read("/v1/chat/completions", fields, tenant_rules=rules)
        return keyed(body.turns.digests, b"", body.salt)

    assert digests("orchard") == digests("orchard") != digests("quarry")


@pytest.mark.parametrize(
    ("path", "takes_adapters"),
    [
        ("/v1/chat/completions", True),
        ("/v1/embeddings", True),
        ("/v1/responses", False),
        ("/v1/rerank", False),
    ],
)
def test_sglang_is_not_asked_for_an_adapter_where_it_would_serve_the_base_model(path, takes_adapters):
    body = read(path, {"model": "sql"})
    assert body.can_be_sent_to(worker_of("sglang", adapters=("sql",))) is takes_adapters
    assert body.can_be_sent_to(worker_of("vllm", adapters=("sql",)))


@pytest.mark.parametrize(("release", "declines"), [("0.30.0", False), ("", False), ("0.35.0", True)])
def test_unless_vllm_declines_a_late_read_only_a_watched_stream_is_split(release, declines):
    for role in ("prefill", "decode"):
        worker = worker_of("vllm", role=role, release=release)
        for stream, is_watched in product((False, True), repeat=2):
            body = read("/v1/completions", {"prompt": "hi", "stream": stream})
            assert Splitting(body, is_watched=is_watched).splits_on(worker) is (
                declines or (stream and is_watched)
            )
