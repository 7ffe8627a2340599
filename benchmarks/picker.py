"""What `kvbus picker` and Envoy cost for each request, under the load of the proxy's benchmark: make bench PART=picker

`kvbus router` takes the same load, for comparison.
The setups take short turns, because a shared machine's speed drifts.
"""

import argparse
import asyncio
import os
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from statistics import mean

import uvloop

from benchmarks.proxy.__main__ import cpu_of_a_chat, wait_until_serving
from benchmarks.proxy.routers import LOGS, Router, engines_config, start_engines, start_router
from harness.processes import Processes, unwind_on_sigterm
from support.envoy import Envoy, config

MODES = {"off": "NONE", "on": "FULL_DUPLEX_STREAMED"}  # of response bodies
CHATS = {1: 640, 100: 96}  # in one turn, by their number of chunks
PICKER_PORT, ROUTER_PORT = 9002, 8090


async def measure(picker, envoys, router, turns):
    """For each setup and length of response, kvbus's and Envoy's CPU time for a chat in each turn."""
    # Under the name "kvbus", each response has to show that it was routed by its tokens.
    setups = {
        f"picker, response bodies {mode}": (Router("kvbus", envoy.port, picker), envoy.process.cpu_seconds)
        for mode, envoy in envoys.items()
    }
    setups["`kvbus router`, with no Envoy"] = router, lambda: 0
    for front, _ in setups.values():
        await wait_until_serving(front.port)
    await asyncio.sleep(1)  # for them to find the second engine
    for front, _ in setups.values():
        await cpu_of_a_chat(front, 320, 2)
    taken = defaultdict(list)
    for _, (name, (front, envoys_cpu)), (chunks, chats) in product(
        range(turns), setups.items(), CHATS.items()
    ):
        before = envoys_cpu()
        own, _ = await cpu_of_a_chat(front, chats, chunks)
        taken[name, chunks].append((own, (envoys_cpu() - before) / chats))
    return taken


def print_table(taken):
    means = {key: [mean(column) for column in zip(*turns, strict=True)] for key, turns in taken.items()}
    print("| setup | chunks in the response | kvbus's CPU | Envoy's CPU |\n|---|--:|--:|--:|")
    for (name, chunks), (own, envoys) in means.items():
        print(f"| {name} | {chunks} | {own * 1e3:.2f} ms | {f'{envoys * 1e3:.2f} ms' if envoys else ''} |")
    print(f"\n{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = max(parser.parse_args().turns, 1)
    unwind_on_sigterm()
    with Processes(LOGS) as processes, ExitStack() as stack:
        start_engines(processes)
        router = start_router(processes, "kvbus", ROUTER_PORT)
        # The router's own bridge has the default bus.
        picker = processes.start("picker", "--config", engines_config(), "--bus", "tcp://127.0.0.1:7700")
        picker.wait_for_port(PICKER_PORT)
        envoys = {
            name: stack.enter_context(
                Envoy(config([f"127.0.0.1:{PICKER_PORT}"], response_body_mode=mode), LOGS)
            )
            for name, mode in MODES.items()
        }
        print_table(uvloop.run(measure(picker, envoys, router, turns)))


if __name__ == "__main__":
    main()
