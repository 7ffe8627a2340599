"""A plugin that was written for the first release works, unchanged, in today's commands."""

import json
from contextlib import ExitStack
from importlib.metadata import distributions, version

import pytest
from packaging.requirements import Requirement

from compatibility import RELEASES
from harness.processes import kvbus
from harness.waiting import until
from support.router import Router
from support.serving import Server

MODEL, PROMPT = "org/model", "a prompt that is long enough to fill just three blocks"
PLUGIN = RELEASES / "5c3beaf/plugin"
PREDICTION = "X-Kvbus-Predicted-Tokens"


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """Its dist-info folder shows its entry point to the programs that a test starts."""
    monkeypatch.setenv("PYTHONPATH", str(PLUGIN))


def test_pip_would_still_install_it():
    [plugin] = distributions(path=[str(PLUGIN)])
    [core] = [need for need in map(Requirement, plugin.requires) if need.name == "kvbus"]
    assert core.specifier.contains(version("kvbus"), prereleases=True)


def test_its_engine_dialect_and_policy_take_effect_in_the_router(processes):
    with ExitStack() as stack:
        other, server = servers = [Server(MODEL, adapters=["sql"]) for _ in range(2)]
        for each in servers:
            stack.callback(each.stop)
            each.tokenize = lambda body: {"ids": list(body["relic_text"].encode())}
        flags = "--policy", "favourite", "--set", f"worker={server.name}"
        router = Router(processes, *(f"relic={each.url}" for each in servers), *flags).wait_for(2)

        def complete(**fields):
            reply = router.complete(PROMPT, **fields)
            assert reply.status == 200, reply.raw
            return reply.headers.get(PREDICTION)

        # A hit can be predicted only through `tokenize` and `tokens`, and the plugin's translator.
        assert complete() == "0"
        router.wait_until_cached({"prompt": PROMPT})
        assert complete() == "48"

        # The engine reported 0 and 48, and `cached_tokens` adds 1 to each.
        until(lambda: router.metric("comparisons_total") == 2)
        assert router.metric("reported_tokens_total") == 50

        # `reads_cache` sends this one by load, with no prediction.
        assert complete(relic_fresh=True) is None
        assert router.metric("untokenized_total", engine="relic", reason="unpredictable") == 1

        # `adapter` reads the engine's own field, and `spell` rewrites the request or refuses it.
        assert complete(relic_adapter={"name": "sql"}) == "0"
        assert server.seen[-1].body == {"model": "sql", "prompt": PROMPT, "relic_base": MODEL}
        router.wait_until_cached({"prompt": PROMPT}, lora_name="sql")
        assert router.complete(PROMPT, relic_adapter={"name": "absent"}).status == 404
        assert router.complete(PROMPT, relic_adapter="sql").status == 422

        # Any built-in policy would have sent one of these to the other worker.
        for number in range(4):
            assert router.complete(f"{number} {PROMPT}").status == 200
        assert (len(server.seen), other.seen) == (8, [])


def test_its_scaler_and_policy_take_effect_in_a_replay():
    settings = ("scaler.fixed.size=5", "scaling.interval_s=0.1", "traffic.requests=20")
    flags = "--workers", 2, "--seed", 1, "--policy", "favourite", "--scaler", "fixed", "--json"
    done = kvbus("replay", *flags, *(f"--set={setting}" for setting in settings))
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)["favourite"]
    assert (summary["peak_workers"], summary["completed"]) == (5, 20)
