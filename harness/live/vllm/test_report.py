"""The router's report, before two servers of the scripted model, for clients that do not ask for usage."""

from random import Random

import pytest

from harness.client import complete, fetch, metric
from harness.engines.vllm import BLOCK_SIZE, Vllm
from harness.router import PATIENT, ROUTER, start_router
from harness.traffic import MODEL
from harness.waiting import until

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"{name} the files " * 20, "parameters": {}},
    }
    for name in ("read", "write", "search")
]
RULES = "Answer briefly and truthfully. " * 30
TURNS = 4


@pytest.fixture(scope="module")
def servers(shared_processes):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    started = [
        Vllm(shared_processes, "scripted", blocks=2048, number=number, flags=flags) for number in (1, 2)
    ]
    return [server.wait() for server in started]


def talk(seed, *, system=lambda turn: RULES, tools=lambda turn: TOOLS):
    random, history = Random(seed), []
    for turn in range(TURNS):
        history.append({"role": "user", "content": " ".join(str(random.random()) for _ in range(10))})
        messages = [{"role": "system", "content": system(turn)}, *history]
        body = {
            "model": MODEL,
            "messages": messages,
            "tools": tools(turn),
            "max_tokens": 4,
            "stream": turn > 0,
        }
        reply = complete(ROUTER, body)
        assert turn == 0 or not any(event.get("usage") for event in reply.events)
        history.append({"role": "assistant", "content": f"Answer {random.random()}."})


def test_the_totals_are_the_engines_own_and_each_change_is_named(processes, servers):
    def counted(name):
        return sum(metric(server.url, f"vllm:{name}_total") for server in servers)

    start_router(processes, *(server.argument for server in servers), *PATIENT, serving=2)
    until(lambda: fetch(f"{ROUTER}/report").json["capacity_tokens"])
    before = counted("prompt_tokens"), counted("prefix_cache_hits")
    talk(1)
    assert not fetch(f"{ROUTER}/report").json["changes"]
    talk(2, system=lambda turn: f"It is 09:0{turn}. {RULES}")
    talk(3, tools=lambda turn: [TOOLS[n] for n in ((0, 1, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))[turn]])
    until(lambda: fetch(f"{ROUTER}/report").json["requests"] == 3 * TURNS)
    report = fetch(f"{ROUTER}/report").json
    print({key: report[key] for key in ("prompt_tokens", "cached_tokens", "misses", "changes", "notes")})
    assert report["prompt_tokens"] == counted("prompt_tokens") - before[0]
    assert report["cached_tokens"] == counted("prefix_cache_hits") - before[1] > 0
    assert sum(report["misses"].values()) == report["prompt_tokens"] - report["cached_tokens"]
    assert not report["predicted_requests"] + report["misses"]["unknown"]
    assert {change["part"]: change["requests"] for change in report["changes"]} == {"system": 3, "tools": 3}
    assert report["capacity_tokens"] == pytest.approx(2 * 2048 * BLOCK_SIZE, rel=0.01)
