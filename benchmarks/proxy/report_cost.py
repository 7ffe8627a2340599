"""Measures the report's share of the router's CPU time, under the load of this benchmark."""

import argparse
import asyncio
import os
import sys
from statistics import median

import uvloop

from benchmarks.proxy.__main__ import cpu_of_a_chat, wait_until_serving
from benchmarks.proxy.engine import PORTS
from benchmarks.proxy.routers import LOGS, Router, engines_config, start_engines, start_router
from harness.processes import Processes, unwind_on_sigterm

CHATS = {1: 160, 100: 32}  # in one turn, by their number of chunks


def start_bare_router(processes, name, port, **variables):
    command = sys.executable, "-m", "benchmarks.proxy.bare_router", "router", "--config", engines_config()
    process = processes.launch(
        name, *command, "--port", port, "--bus", f"tcp://127.0.0.1:{2 * port}", env=variables
    )
    return Router(name, port, process)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=40)
    turns = max(parser.parse_args().turns, 4)
    with Processes(LOGS) as processes:
        start_engines(processes)
        await wait_until_serving(PORTS[0])
        routers = [
            start_router(processes, "kvbus", 8090),
            start_bare_router(processes, "no-report", 8091),
            start_bare_router(processes, "no-usage", 8092, WITHOUT_USAGE="1"),
        ]
        for router in routers:
            await wait_until_serving(router.port)
        await asyncio.sleep(1)
        print("| CPU for a chat | kvbus | with no report | and not asking for usage |\n|---|--:|--:|--:|")
        for chunks, chats in CHATS.items():
            taken = [
                [(await cpu_of_a_chat(router, chats, chunks))[0] for router in routers]
                for _ in range(1 + (turns if chunks == 1 else turns // 4))
            ][1:]
            # Each turn is compared within itself, because a shared machine's speed drifts.
            shares = [median(turn[column] / turn[0] - 1 for turn in taken) for column in (1, 2)]
            whole = median(turn[0] for turn in taken)
            print(f"| of {chunks} chunks | {whole * 1e3:.2f} ms | {shares[0]:+.1%} | {shares[1]:+.1%} |")
    print(f"\n{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    unwind_on_sigterm()
    uvloop.run(main())
