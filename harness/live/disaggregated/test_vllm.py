"""The router before vLLM's prefill and decode workers, with NIXL over TCP between them."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.client import complete, fetch, metric
from harness.engines.server import NIXL_VARIABLES
from harness.engines.vllm import Vllm
from harness.live.disaggregated import checks
from harness.live.disaggregated.checks import new_question, request_for
from harness.router import ROUTER, workers
from harness.traffic import MODEL
from harness.waiting import until

LEASE_SECONDS = 30  # for which the prefill worker keeps the blocks of a hand-off
ALWAYS_SPLIT = ("--set", "decode_tail_tokens=0")


def start_worker(processes, role, number):
    flags = []
    if role != "aggregated":
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        flags = ["--kv-transfer-config", json.dumps(transfer)]
    channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(8300 + number)}
    return Vllm(processes, "smol", blocks=64, number=number, flags=flags, variables=NIXL_VARIABLES | channel)


@pytest.fixture(scope="module")
def servers(shared_processes):
    started = {role: start_worker(shared_processes, role, n) for n, role in enumerate(checks.ROLES, 1)}
    return {role: server.wait() for role, server in started.items()}


@pytest.fixture(autouse=True)
def empty_caches(servers):
    """So that each test's bridge has no blocks to catch up on."""
    for server in checks.pair(servers):
        fetch(f"{server.url}/reset_prefix_cache", {})


def test_a_split_request_has_the_right_text_and_the_decode_worker_computes_no_prompt(processes, servers):
    def prompt_tokens(source):
        return metric(servers["decode"].url, "vllm:prompt_tokens_by_source_total", source=source)

    checks.route_to_pair(processes, servers, *ALWAYS_SPLIT)
    computed_before = prompt_tokens("local_compute")
    for api in checks.APIS:
        reply = checks.check_text(servers, api, request_for(api, new_question(), stream=True))
        assert "X-Kvbus-Prefill-Worker" in reply.headers
    checks.check_predictions(servers, chats=6)
    assert prompt_tokens("external_kv_transfer") > 0
    assert prompt_tokens("local_compute") == computed_before


def test_an_unstreamed_request_is_not_handed_off_as_this_release_would_read_late(processes, servers):
    checks.route_to_pair(processes, servers, *ALWAYS_SPLIT)
    for api in checks.APIS:
        reply = checks.check_text(servers, api, request_for(api, new_question()))
        assert "X-Kvbus-Prefill-Worker" not in reply.headers


def test_a_batch_of_prompts_has_the_right_text(processes, servers):
    checks.route_to_pair(processes, servers, *ALWAYS_SPLIT)
    batch = request_for("completions", [new_question(), "One, two, three, " * 20])
    checks.check_text(servers, "completions", batch)


@pytest.mark.parametrize("frozen", ["the whole worker", "its engine core"])
def test_a_frozen_decode_worker_fails_its_requests_and_then_gives_the_right_text(processes, servers, frozen):
    def answered():
        return metric(ROUTER, "kvbus_router_proxied_total", outcome="answered")

    prefill, decode, aggregated = (servers[role] for role in checks.ROLES)
    checks.route_to_pair(processes, servers, *ALWAYS_SPLIT)
    # The prompts are token ids, as the router might otherwise ask the frozen worker to tokenize them.
    *bodies, unguarded = (
        request_for("completions", aggregated.tokens_of(request_for("messages", new_question())), stream)
        for stream in (True, True, False)
    )
    *right, right_unguarded = (complete(aggregated.url, body).text for body in (*bodies, unguarded))
    hand_off = {"max_tokens": 1, "min_tokens": 0, "kv_transfer_params": {"do_remote_decode": True}}
    unguarded["kv_transfer_params"] = complete(prefill.url, unguarded | hand_off).json["kv_transfer_params"]

    pids = [decode.process.pid, decode.core_pid()] if frozen == "the whole worker" else [decode.core_pid()]
    with ThreadPoolExecutor() as threads:
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            before = answered()
            answers = [threads.submit(complete, ROUTER, body) for body in bodies]
            until(lambda: answered() >= before + 2, "both prefills", timeout=300)
            time.sleep(LEASE_SECONDS + 5)
            for first in (1000, 3000, 5000, 7000):  # these take the blocks whose lease has ended
                other = {"model": MODEL, "prompt": list(range(first, first + 600)), "max_tokens": 1}
                complete(prefill.url, other | {"cache_salt": frozen})
            assert {answer.exception(timeout=120).code for answer in answers} <= {
                503,
                504,
            }  # it is the only one
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
    assert [complete(decode.url, body).text for body in bodies] == right, "it has cached wrong blocks"
    until(
        lambda: all(each["state"] == "live" and each["healthy"] for each in workers().values()), workers, 120
    )
    assert [complete(ROUTER, body).text for body in bodies] == right
    # A hand-off of the same age that is sent with no router shows that the blocks were really lost.
    assert complete(decode.url, unguarded).text != right_unguarded


def test_turns_that_the_decode_worker_has_cached_skip_the_hand_off(processes, servers):
    checks.route_to_pair(processes, servers)
    checks.check_predictions(servers, chats=4)
    assert metric(ROUTER, "kvbus_router_hand_offs_total", result="cached") > 0


def test_the_doctor_probes_the_hand_off(servers):
    checks.check_doctors_probe(servers)


def test_the_decode_worker_serves_alone_when_the_prefill_worker_is_killed(processes, servers):
    """It comes last, as the prefill worker is not started again."""
    checks.route_to_pair(processes, servers)
    servers["prefill"].process.stop()
    checks.check_text(servers, "chat/completions", request_for("chat/completions", new_question()))
