"""Measures the router's CPU time for a chat as the fleet grows, with and without a hand-off.

One simulated server answers for every worker, each at a loopback address of its own. Every worker has all the system
prompts cached, so each of them is in the index's answer. The bridges are other processes.
"""

import argparse
import asyncio
import json
import os
import resource
import sys
import time
from contextlib import closing
from itertools import count
from statistics import median
from urllib.request import urlopen

import uvloop
from aiohttp import web

from benchmarks.events import Vllm, batch
from benchmarks.proxy.__main__ import TOKENS, wait_until_serving
from benchmarks.proxy.clients import SYSTEM_PROMPTS, Client, chat, system_prompt
from benchmarks.proxy.engine import MODEL, PacedServer, simulated_model
from benchmarks.proxy.routers import LOGS
from harness.processes import Processes, toml, unwind_on_sigterm
from kvbus.net.listening import serving
from kvbus.sim.publisher import EventPublisher

ENGINE_PORT, EVENTS_PORT, REPLAY_PORT = 8101, 8201, 8301
SMALL = 8
WORKERS_OF_A_BRIDGE = 2000  # more could need more file descriptors than a process may have
CHATS = 200  # in one turn
IDLE_SECONDS = 2.0
_numbers = count()


class _EveryWorker(PacedServer):
    async def respond(self, http, body, answer):
        if body.get("kv_transfer_params", {}).get("do_remote_decode"):
            return web.json_response(answer.whole() | {"kv_transfer_params": {"remote_block_ids": [1]}})
        return await super().respond(http, body, answer)


async def serve_engines():
    publisher = EventPublisher(events=f"tcp://*:{EVENTS_PORT}", replay=f"tcp://*:{REPLAY_PORT}")
    server = _EveryWorker("vllm", simulated_model(), publishers=[publisher])
    layout, hashes, stores = Vllm(), count(1), []
    for number in range(SYSTEM_PROMPTS):
        tokens = server.model.tokenizer.encode(system_prompt(number, TOKENS))
        blocks = len(tokens) // layout.block_size
        stores += layout.stores(
            [next(hashes) for _ in range(blocks)], None, tokens[: blocks * layout.block_size]
        )
    publisher.open()
    publisher.publish(batch(stores))
    server.start_ranks()
    async with serving(
        server.application(), "0.0.0.0", ENGINE_PORT, "port"
    ):  # the namespace has only loopback
        await asyncio.Event().wait()


def start_router(processes, workers, port, *, is_split):
    """A quarter of a split fleet's workers are prefill workers."""
    hosts = (f"127.0.{1 + number // 250}.{1 + number % 250}" for number in range(workers))
    tables = [
        {
            "name": host,
            "engine": "vllm",
            "model": MODEL,
            "events": f"tcp://{host}:{EVENTS_PORT}",
            "replay": f"tcp://{host}:{REPLAY_PORT}",
            "advertise_url": f"http://{host}:{ENGINE_PORT}",
            "role": ("decode" if number % 4 else "prefill") if is_split else None,
        }
        for number, host in enumerate(hosts)
    ]
    buses = []
    for first in range(0, workers, WORKERS_OF_A_BRIDGE):
        bus = f"tcp://127.0.0.1:{2 * port + 100 * len(buses)}"
        config = LOGS / f"fleet-{port}-{first}.toml"
        config.write_text(toml({"bus": bus}, tables[first : first + WORKERS_OF_A_BRIDGE]))
        processes.start("bridge", "--config", config)
        buses += ["--bus", bus]
    router = processes.start("router", *buses, "--port", port)
    router.wait_for_port(port)

    def all_are_live():
        with urlopen(f"http://127.0.0.1:{port}/workers") as answer:
            return sum(worker["state"] == "live" for worker in json.load(answer).values()) == workers

    router.wait_until(lambda: all_are_live() or time.sleep(0.5), timeout=180)
    return router


async def idle_share(router):
    before = router.cpu_seconds()
    await asyncio.sleep(IDLE_SECONDS)
    return (router.cpu_seconds() - before) / IDLE_SECONDS


async def cpu_of_a_chat(router, port, idle, chats=CHATS):
    """Less what the router would have taken in that time with no requests."""
    requests = [chat(next(_numbers), TOKENS, 1, 0) for _ in range(chats)]
    with closing((client := await Client.connect(port)).transport):
        before, began = router.cpu_seconds(), time.monotonic()
        for request in requests:
            await client.ask(request, 1)
            if b"x-kvbus-predicted-tokens" not in client.headers:
                sys.exit(f"kvbus did not route by tokens, which would make it look cheaper; see {LOGS}")
        return (router.cpu_seconds() - before - idle * (time.monotonic() - began)) / chats


async def print_row(workers, turns, *, is_split):
    with Processes(LOGS) as processes:
        processes.launch("engines", sys.executable, "-m", __spec__.name, "--engines")
        await wait_until_serving(ENGINE_PORT)
        sizes = {8090: SMALL, 8091: workers}
        routers = {
            port: start_router(processes, size, port, is_split=is_split) for port, size in sizes.items()
        }
        for port, router in routers.items():
            # A new router asks each engine once whether it has a render route.
            await cpu_of_a_chat(router, port, 0, max(sizes[port], CHATS))
        idle = {port: await idle_share(router) for port, router in routers.items()}
        taken = [
            [await cpu_of_a_chat(router, port, idle[port]) for port, router in routers.items()]
            for _ in range(turns)
        ]
    small, large = (median(column) * 1e3 for column in zip(*taken, strict=True))
    ratio = median(one / other for other, one in taken)
    kind = "disaggregated" if is_split else "aggregated"
    print(
        f"| {workers:,}, {kind} | {small:.2f} ms | {large:.2f} ms | {ratio:.2f} | {idle[8091]:.0%} |",
        flush=True,
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[1000, 4000])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--engines", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engines:
        await serve_engines()
    print(
        f"| workers | CPU for a chat on {SMALL} | on these | ratio | idle, of a core |\n|---|--:|--:|--:|--:|"
    )
    for is_split in (False, True):
        for workers in options.workers:
            await print_row(workers, options.turns, is_split=is_split)
    print(f"\n{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    unwind_on_sigterm()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main())
