"""A plugin's exception may quote a salt, so only its type and place may be seen."""

from harness.waiting import until
from support.router import Router

SALT = "hush-hush"
PLUGIN = """
from kvbus.plugin import hookimpl
from kvbus.selection import Policy
from kvbus_vllm import Vllm
from kvbus_vllm.dialect import VllmDialect

last_body = {}

def failing(name):
    def method(self, given, *more):
        global last_body
        last_body = given if isinstance(given, dict) and "model" in given else last_body
        if given == name or last_body.get("fail") == name:
            raise KeyError("hush-hush")
        return getattr(VllmDialect, name)(self, given, *more)
    return method

METHODS = "reads_cache spell adapter notices tokenize tokens cached_tokens".split()
Buggy = type("Buggy", (VllmDialect,), {"adapter_field": "lora"} | {name: failing(name) for name in METHODS})

class Engine(Vllm):
    name, dialect = "buggy", Buggy()

class Picky(Policy):
    name = "picky"
    def costs(self, candidates):
        if candidates[0].prompt_tokens == 3:
            raise KeyError("hush-hush")
        return [] if candidates[0].prompt_tokens == 4 else [0]

@hookimpl
def kvbus_engine():
    return Engine()

@hookimpl
def kvbus_policy():
    return Picky
"""


def test_a_bug_is_logged_once_by_its_place_and_fails_only_what_it_must(processes, server, tmp_path):
    (tmp_path / "kvbus_buggy.py").write_text(PLUGIN)
    (info := tmp_path / "kvbus_buggy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvbus-buggy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvbus]\nbuggy = kvbus_buggy\n")
    arguments = f"buggy={server().url}", "--policy", "picky"
    router = Router(processes, *arguments, env={"PYTHONPATH": str(tmp_path)}).wait_for(1)

    refused = [
        {"lora": "adapter"},
        {"fail": "spell"},
        {"fail": "notices"},
        {"prompt": [1] * 3},
        {"prompt": [1] * 4},
    ]
    for fields in refused * 2:
        reply = router.complete(cache_salt=SALT, **fields)
        assert (reply.status, "log says where" in reply.json["error"]["message"]) == (500, True)
        assert SALT.encode() not in reply.raw
    for method in ("reads_cache", "tokenize", "tokens"):
        reply = router.complete(fail=method)
        assert (reply.status, reply.headers["X-Kvbus-Predicted-Tokens"]) == (200, None)
    assert router.metric("untokenized_total", reason="plugin_error") == 3
    assert router.complete(fail="cached_tokens").status == 200
    until(lambda: router.booked() == 0)

    log = router.process.log
    for method in ("adapter", "spell", "notices", "reads_cache", "tokenize", "tokens", "cached_tokens"):
        assert log.count(f"`Dialect.{method}` failed: KeyError at {tmp_path}/kvbus_buggy.py") == 1
    assert log.count("the policy `picky` failed: KeyError at") == 1
    assert SALT not in log and "tokenizer refused" not in log
