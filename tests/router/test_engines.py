"""One model on all three engines, each with its own name for it."""

import base64
import gzip
import json
from pathlib import Path

from support.processes import toml
from support.rig import MODEL
from support.serving import Router
from support.waiting import until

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
    (path,) = Path(__file__).parents[2].glob("plugins/trtllm/**/trtllm-v2-scopes.jsonl.gz")
    with gzip.open(path) as file:
        header, *lines = map(json.loads, file)
    last, probe = [
        (at, p) for at, p in enumerate(lines) if all(map(p.get, ("cached_tokens", "salt", "adapter")))
    ][3]

    created, *later = [base64.b64decode(line["frames"][0]) for line in lines[:last] if "frames" in line]
    polls = [created]
    engine = server(routes={"/kv_cache_events": lambda: polls.pop(0) if polls else []})
    router = Router(processes, f"trtllm={engine.url}").wait_for(1)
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
