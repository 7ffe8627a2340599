"""The router before two servers with a real model, given only their URLs.

This vLLM does not say where its events are, so each server needs the default ports, and a host of its own.
"""

import pytest

from harness.client import STREAMED
from harness.comparison import Comparison
from harness.engines.vllm import Vllm
from harness.network import Host
from harness.router import PATIENT, serving_workers, start_router
from harness.traffic import SALTED, WORDS, Traffic
from harness.waiting import until

REQUESTS = 240
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def servers(shared_processes):
    started = [Vllm(shared_processes, "smol", blocks=64, host=Host(shared_processes)) for _ in range(2)]
    return [server.wait() for server in started]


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
    traffic = Traffic(0, WORDS, unit=12, scopes=SALTED)
    for number in range(REQUESTS):
        if number == REQUESTS // 2:
            halfway(servers[0])
            until(lambda: serving_workers() == 2)
        prompt = traffic.next_prompt()
        body = prompt.as_chat() | {"max_tokens": 3, "temperature": 0}
        if number % 3 == 0:
            body |= STREAMED
        if number % 5 == 0:
            body |= {"tools": [TOOL], "tool_choice": "none"}
        traffic.finish(prompt, [comparison.send(body).text])
    comparison.check()
