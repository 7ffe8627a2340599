"""One model on all three engines, each with its own name for it."""

import base64
import gzip
import json
from pathlib import Path

import pytest

from harness.processes import toml
from harness.waiting import until
from support.rig import MODEL
from support.router import Router
from support.serving import tokenize

SQL = {"lora_name": "sql", "lora_int_id": 7, "lora_path": "/adapters/sql"}


def test_each_engine_gets_its_own_spelling_and_only_adapters_that_it_has(processes, server, tmp_path):
    engines = {
        "vllm": server(model="v", adapters=["sql", "solo"]),
        "sglang": server(model="s", adapters=["sql"], routes={"/server_info": {"served_model_name": "s"}}),
        "trtllm": server(model="t", routes={"/kv_cache_events": []}),
    }
    tables = [{"engine": kind, "url": each.url, "model": MODEL} for kind, each in engines.items()]
    (tmp_path / "c.toml").write_text(toml({}, tables))
    router = Router(processes, "--config", tmp_path / "c.toml", "--policy", "round_robin")
    until(lambda: len(router.workers()) == 3)

    def received(**fields):
        for each in engines.values():
            each.seen.clear()
        assert [router.complete("hi", **fields).status for _ in range(3)] == [200] * 3
        return {kind: each.seen[0].body for kind, each in engines.items() if each.seen}

    def body(model, **fields):
        return {"model": model, "prompt": "hi"} | fields

    assert received() == received(model="s") == {"vllm": body("v"), "sglang": body("s"), "trtllm": body("t")}
    assert [len(engines[kind].tokenized) for kind in ("vllm", "sglang")] == [6, 6]
    listed = {"vllm": body("sql"), "sglang": body("s:sql")}
    assert received(model="sql") == received(model=f"{MODEL}:sql") == received(lora_path="sql") == listed
    assert received(lora_request=SQL) == listed | {"trtllm": body("t", lora_request=SQL)}
    assert received(model="solo") == {"vllm": body("solo")}

    for fields, status, words in (
        ({"model": f"{MODEL}:other"}, 404, "listed: solo, sql"),
        ({"model": "solo", "lora_path": "sql"}, 422, "second adapter"),
        ({"lora_request": "sql"}, 422, "`lora_request`"),
        ({"model": 1}, 422, "`model`"),
        ({"cache_salt": 1}, 422, "`cache_salt`"),
    ):
        reply = router.complete(**fields)
        assert (reply.status, words in reply.json["error"]["message"]) == (status, True)


def test_trtllm_needs_no_list_of_the_salts_and_adapters_that_pass_through(processes, server):
    (path,) = Path(__file__).parents[3].glob("plugins/trtllm/**/trtllm-v2-scopes.jsonl.gz")
    with gzip.open(path) as file:
        header, *lines = map(json.loads, file)
    last, probe = [
        (at, p) for at, p in enumerate(lines) if all(map(p.get, ("cached_tokens", "salt", "adapter")))
    ][3]

    created, *later = [base64.b64decode(line["frames"][0]) for line in lines[:last] if "frames" in line]
    polls = [created]
    engine = server(routes={"/kv_cache_events": lambda: polls.pop(0) if polls else []})
    router = Router(processes, f"trtllm={engine.url},reuse_match_backoff=0").wait_for(1)
    until(lambda: router.workers()[engine.name]["accuracy"] == "exact")
    chat = {"model": MODEL, "messages": []}
    for salt in header["config"]["known_salts"]:
        router.post("/v1/chat/completions", **chat, cache_salt=salt)
    for name, number in header["config"]["adapters"].items():
        router.post("/v1/chat/completions", **chat, lora_request={"lora_name": name, "lora_int_id": number})
    polls += later
    ask = {
        "model": MODEL,
        "token_ids": probe["tokens"],
        "lora_name": probe["adapter"],
        "cache_salt": probe["salt"],
    }
    until(
        lambda: (
            [each["tokens"] for each in router.post("/match", **ask).json.values()]
            == [probe["cached_tokens"]]
        )
    )


@pytest.fixture
def sglang(processes, server):
    """A router before an engine that has SGLang's dialect. It publishes no events, so it is used by load."""
    engine = server(routes={"/server_info": {"served_model_name": MODEL}})
    router = Router(processes, f"sglang={engine.url}")
    until(lambda: router.complete().status == 200)
    engine.tokenized.clear()
    return router, engine


def chat(router, **fields):
    messages = [{"role": "user", "content": "a chat that is long enough to fill some blocks"}]
    assert router.post("/v1/chat/completions", model=MODEL, messages=messages, **fields).status == 200
    until(lambda: router.booked() == 0)


def test_an_sglang_chat_with_input_ids_is_not_tokenized(sglang):
    router, engine = sglang
    chat(router, input_ids=[1, 2, 3])
    assert not engine.tokenized


def test_sglangs_hit_is_not_compared_when_there_are_several_samples(sglang):
    router, _ = sglang
    until(lambda: router.metric("comparisons_total") == 1)
    chat(router, n=2)
    chat(router, n=1)
    assert router.metric("comparisons_total") == 2


@pytest.mark.parametrize("adds_start_token", [True, False])
def test_a_start_token_that_sglangs_tokenize_leaves_out_is_learned_from_a_response(sglang, adds_start_token):
    router, engine = sglang

    def without_first_token(body):
        return tokenize(body)[1:] if "messages" in body else [ord("n")] * adds_start_token

    engine.tokenize = without_first_token
    for _ in range(4):
        chat(router)
    # The second chat is the first with a hit. Its length is wrong only if the cause is not a start token.
    assert router.metric("comparisons_total", verdict="template") == (0 if adds_start_token else 3)
    assert [each.body.get("prompt") for each in engine.tokenized].count("") == 1
