"""`kvbus report --bus` beside vllm-router's round robin, with no kvbus router."""

from urllib.parse import urlsplit

import pytest

from harness import BUILD
from harness.client import complete
from harness.engines.vllm import BLOCK_SIZE, Vllm
from harness.router import ROUTER
from harness.waiting import caught_up
from harness.waste import TrueWaste, chats, end_audit, start_audit
from kvbus import connect

BUS = "tcp://127.0.0.1:7600"


def test_the_audit_finds_the_waste_that_the_engines_answers_show(processes):
    started = [Vllm(processes, "llama", blocks=128, number=number) for number in range(2)]
    servers = [server.wait() for server in started]
    bridge = processes.start("bridge", *(server.argument for server in servers))
    for server in servers:
        bridge.wait_for_log(f"{server.name}: live")
    port = urlsplit(ROUTER).port
    flags = f"--policy round_robin --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --worker-urls"
    command = BUILD / "vllm-router/bin/vllm-router", *flags.split(), *(server.url for server in servers)
    processes.launch("vllm-router", *command).wait_for_port(port)

    truth = TrueWaste(BLOCK_SIZE, servers[0].tokens_of)
    requests = list(chats(1, count=16, turns=8, turn_words=80))
    audit = None
    with connect(BUS) as index:

        def wait_for_events():
            for server in servers:
                server.read_events()
                caught_up(index, server.name, len(server.batches))

        for number, body in enumerate(requests):
            if number == 20:  # as in real use, the audit starts on a fleet whose caches are warm
                wait_for_events()
                audit = start_audit(processes, BUS)
                truth.computed_tokens = truth.wasted_tokens = 0
            truth.add(body, complete(ROUTER, body))
        wait_for_events()

    found = end_audit(audit)
    again = found["computed_again"]
    print(f"\ncomputed: {truth.computed_tokens} by the answers, {found['computed_tokens']} by the audit")
    print(
        f"computed again: {truth.wasted_tokens} by the answers, {sum(again.values())} by the audit, {again}"
    )
    assert min(again["elsewhere"], again["evicted"], found["set_aside"]["snapshots"]) > 0
    assert sum(again.values()) == pytest.approx(truth.wasted_tokens, rel=0.1)
    assert found["computed_tokens"] == pytest.approx(truth.computed_tokens, rel=0.1)
