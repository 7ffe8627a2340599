"""Measures a long chat's turns before real vLLM, directly and through each router, for docs/benchmarks.md."""

import argparse
import os
import sys
import time
from random import Random
from statistics import median

from benchmarks.proxy.routers import LOGS, NAMES, Engines, start_router
from harness.client import STREAMED, complete, fetch
from harness.engines.vllm import BLOCK_SIZE, Vllm
from harness.processes import Processes, unwind_on_sigterm
from harness.traffic import MODEL, Prompt, words
from harness.waiting import until

DOCUMENT_TOKENS = 60_000
FIRST, LATER = "A first turn, of a prompt that the engine has cached", "A later turn"
_random = Random(0)


def start_engines(processes: Processes, document: Prompt) -> Engines:
    """Both have the document cached, so that no router's choice of a worker costs it a prefill."""
    servers = [Vllm(processes, "agent", blocks=8192, number=number) for number in (1, 2)]
    for server in servers:
        complete(server.wait().url, document.as_chat() | {"max_tokens": 1})
    return Engines(
        model=MODEL,
        urls=[server.url for server in servers],
        events=[f"tcp://127.0.0.1:{server.events_port}" for server in servers],
        replays=[f"tcp://127.0.0.1:{server.replay_port}" for server in servers],
    )


def seconds_for(url: str, chat: Prompt, *, is_predicted: bool) -> float:
    body = chat.as_chat() | STREAMED | {"max_tokens": 1}
    started = time.perf_counter()
    reply = complete(url, body)
    seconds = time.perf_counter() - started
    if reply.cached_tokens < DOCUMENT_TOKENS - BLOCK_SIZE:
        sys.exit(f"a turn through {url} missed the cache; see {LOGS}")
    if is_predicted and reply.predicted_tokens != reply.cached_tokens:
        sys.exit(
            f"kvbus predicted {reply.predicted_tokens} tokens for a hit of {reply.cached_tokens}; see {LOGS}"
        )
    return seconds


def measure(urls: dict[str, str], document: Prompt, chats: int) -> dict[str, dict[str, list[float]]]:
    """Each way has chats of its own. The ways take turns, as a shared machine's speed drifts."""
    times: dict[str, dict[str, list[float]]] = {row: {name: [] for name in urls} for row in (FIRST, LATER)}
    for _ in range(chats):
        talks = dict.fromkeys(urls, document)
        for row in (FIRST, *[LATER] * 4):
            for name, url in urls.items():
                talks[name] = talks[name].plus("user", words(_random, 100))
                times[row][name].append(seconds_for(url, talks[name], is_predicted=name == "kvbus"))
                talks[name] = talks[name].plus("assistant", words(_random, 20))
    return times


def print_table(times: dict[str, dict[str, list[float]]]) -> None:
    print(f"| {DOCUMENT_TOKENS:,} tokens | directly | {' | '.join(NAMES)} |\n|---|{'--:|' * 4}")
    for row, by_way in times.items():
        direct, *routed = map(median, by_way.values())
        cells = [f"{each * 1e3:.0f} ms ({each / direct:.2f})" for each in routed]
        print(f"| {row} | {direct * 1e3:.0f} ms | {' | '.join(cells)} |")
    print(f"{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=6)
    chats = max(parser.parse_args().chats, 1)
    document = Prompt().plus("system", words(_random, DOCUMENT_TOKENS))
    with Processes(LOGS) as processes:
        engines = start_engines(processes, document)
        urls = {"directly": engines.urls[0]}
        for port, name in enumerate(NAMES, 8090):
            router = start_router(processes, name, port, engines)
            urls[name] = url = f"http://127.0.0.1:{port}"
            router.process.wait_until(lambda url=url: complete(url, Prompt().plus("user", ["hi"]).as_chat()))
        until(lambda: fetch(f"{urls['kvbus']}/workers").raw.count('"state":"live"') == len(engines.urls))
        print_table(measure(urls, document, chats))


if __name__ == "__main__":
    unwind_on_sigterm()
    main()
