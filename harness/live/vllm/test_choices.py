"""Which of two servers the router chooses, behind a separate bridge that reads their load."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from harness.client import complete
from harness.engines.vllm import BLOCK_SIZE, Vllm
from harness.processes import kvbus
from harness.router import PATIENT, ROUTER, start_router, workers
from harness.traffic import Prompt, words
from harness.waiting import until


def start_fleet(processes, *router_flags, blocks):
    started = [Vllm(processes, "llama", blocks=blocks, number=number) for number in range(2)]
    first, second = (server.wait() for server in started)
    processes.start("bridge", f"vllm={first.url}", second.argument).wait_for_port(7600)
    start_router(processes, *router_flags, *PATIENT, serving=2)
    until(lambda: all(each["engine_load"] for each in workers().values()))
    return first, second


def send(url, chat, max_tokens=1):
    return complete(url, chat.as_chat() | {"max_tokens": max_tokens, "ignore_eos": True})


def workers_of_new_chats(numbers):
    return [send(ROUTER, Prompt().plus("user", [f"{n} starts a new chat."] * 8)).worker for n in numbers]


def test_the_routers_trace_replays_to_the_same_reuse(processes, tmp_path):
    blocks = 96
    trace = tmp_path / "trace.jsonl"
    start_fleet(processes, "--trace", trace, blocks=blocks)
    random = Random(1)
    chats = [Prompt().plus("system", words(random, 100))] * 14
    order = list(range(len(chats))) * 6
    random.shuffle(order)
    replies = []
    for number in order:
        chat = chats[number].plus("user", words(random, 70))
        replies.append(send(ROUTER, chat, max_tokens=8))
        chats[number] = chat.plus("assistant", [replies[-1].text])
    measured = sum(each.cached_tokens for each in replies) / sum(each.prompt_tokens for each in replies)

    until(lambda: len(trace.read_text().splitlines()) == len(order))
    flags = f"--workers 2 --blocks {blocks - 1} --block-size {BLOCK_SIZE} --policy kv --seed 1 --json"
    replayed = json.loads(kvbus("replay", trace, *flags.split()).stdout)["kv"]["reuse"]
    print(f"\nreuse on {len(order)} requests: measured {measured:.1%}, replayed {replayed:.1%}")
    assert replayed == pytest.approx(measured, abs=0.03)


def test_new_chats_avoid_a_server_that_has_direct_traffic(processes):
    # If the new chats filled much of a cache, the price of its space would send the last ones to the busy server.
    busy, idle = start_fleet(processes, blocks=2048)
    assert set(workers_of_new_chats(range(10))) == {busy.name, idle.name}
    done = threading.Event()

    def keep_busy(number):
        while not done.is_set():
            send(busy.url, Prompt().plus("user", [f"Direct {number}"]), max_tokens=300)

    with ThreadPoolExecutor(4) as threads:
        for number in range(4):
            threads.submit(keep_busy, number)
        try:
            until(lambda: (workers()[busy.name]["engine_load"] or {}).get("running", 0) >= 3)
            assert workers_of_new_chats(range(10, 20)) == [idle.name] * 10
        finally:
            done.set()
