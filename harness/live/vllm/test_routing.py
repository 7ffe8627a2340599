"""The router before two servers with a real model, given only their URLs.

This vLLM does not say where its events are, so each server needs the default ports, and a host of its own.
"""

from random import Random

import pytest

from harness.client import STREAMED
from harness.comparison import Comparison
from harness.engines.vllm import Vllm
from harness.network import Host
from harness.router import PATIENT, serving_workers, start_router
from harness.traffic import Prompt, Scope, words
from harness.waiting import until

CHATS = 48
OPEN_CHATS = 6
TURNS = 5
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def servers(shared_processes):
    started = [Vllm(shared_processes, "smol", blocks=64, host=Host(shared_processes)) for _ in range(2)]
    return [server.wait() for server in started]


def chat(number, comparison):
    """Each step takes one turn, and yields its number."""
    random = Random(number)
    scope = Scope(salt=f"tenant-{number % 8}" if number % 4 == 0 else None)
    tools = {"tools": [TOOL], "tool_choice": "none"} if number % 5 == 0 else {}
    prompt = Prompt(scope=scope).plus("system", words(Random(-1 - number % 3), 40))
    for turn in range(1, TURNS + 1):
        prompt = prompt.plus("user", words(random, random.randint(8, 40)))
        streamed = STREAMED if len(comparison.outcomes) % 3 == 0 else {}
        reply = comparison.send(prompt.as_chat() | tools | streamed | {"max_tokens": 3, "temperature": 0})
        prompt = prompt.plus("assistant", [reply.text])
        yield turn


# The restart comes last, as a later router could not count the batches from before it.
@pytest.mark.parametrize(("policy", "halfway"), [("round_robin", Vllm.clear), ("kv", Vllm.restart)])
def test_each_prediction_is_exact_across_a_lost_cache(processes, servers, policy, halfway):
    for server in servers:
        server.clear()
    urls = [f"vllm={server.url}" for server in servers]
    start_router(
        processes, *urls, "--policy", policy, "--seed", 0, *PATIENT, serving=2, quick_heartbeats=True
    )
    comparison = Comparison(servers)
    waiting = [chat(number, comparison) for number in range(CHATS)]
    talking = []
    order = Random(0)
    for number in range(CHATS * TURNS):
        while waiting and len(talking) < OPEN_CHATS:
            talking.append(waiting.pop())
        if number == CHATS * TURNS // 2:
            halfway(servers[0])
            until(lambda: serving_workers() == 2)
        talk = order.choice(talking)
        if next(talk) == TURNS:
            talking.remove(talk)
    comparison.check()
