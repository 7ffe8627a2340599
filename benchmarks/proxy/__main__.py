"""Measures the routers, and prints the table of docs/benchmarks.md.

They take short turns under the load, because a shared machine's speed drifts within a minute.
"""

import argparse
import asyncio
import os
import resource
import sys
from contextlib import closing, suppress
from itertools import count
from statistics import mean, median

import uvloop

from benchmarks.proxy.clients import Client, chat
from benchmarks.proxy.engine import PORTS
from benchmarks.proxy.routers import LOGS, NAMES, start_engines, start_router
from harness.processes import Processes, unwind_on_sigterm

AT_ONCE, TOKENS, PACE = 32, 2000, 0.01
CHATS = {1: 640, 100: 128}  # in one turn, by their number of chunks
TIMED = {2000: 30, 100_000: 10}  # requests in one turn, by their number of tokens
STREAMS = 5000

SHORT, LONG = "CPU for a chat of 1 chunk", "CPU for a chat of 100 chunks"
READS = "Reads by the client in those 100 chunks"
_numbers = count()


async def wait_until_serving(port):
    async with asyncio.timeout(60):
        while True:
            with suppress(OSError), closing((client := await Client.connect(port)).transport):
                return await client.ask(chat(0, TOKENS, 1, 0), 1)
            await asyncio.sleep(0.1)


async def cpu_of_a_chat(router, chats, chunks):
    """The router's CPU time for each chat, and the mean number of reads in which a client got one."""
    requests, reads = [chat(next(_numbers), TOKENS, chunks, PACE) for _ in range(chats)], []

    async def talk(place):
        await asyncio.sleep(place * PACE / AT_ONCE)  # or all would get their chunks at the same moments
        with closing((client := await Client.connect(router.port)).transport):
            while requests:
                await client.ask(requests.pop(), chunks)
                reads.append(client.reads)
                if router.name == "kvbus" and b"x-kvbus-predicted-tokens" not in client.headers:
                    sys.exit(f"kvbus did not route by tokens, which would make it look cheaper; see {LOGS}")

    before = router.process.cpu_seconds()
    await asyncio.gather(*map(talk, range(AT_ONCE)))
    return (router.process.cpu_seconds() - before) / chats, sum(reads) / chats


async def added_delay(router, tokens, requests):
    """The median time to the first token through the router, less that straight from an engine."""
    clients, times = [await Client.connect(port) for port in (router.port, PORTS[0])], ([], [])
    for _ in range(requests):
        request = chat(next(_numbers), tokens, 1, 0)
        for client, taken in zip(clients, times, strict=True):
            await client.ask(request, 1)
            taken.append(client.first_token)
    for client in clients:
        client.transport.close()
    return median(times[0]) - median(times[1])


async def memory_with_streams(router):
    clients = []

    async def open_streams():
        while len(clients) < STREAMS:
            clients.append(client := Client())
            await asyncio.get_running_loop().create_connection(
                lambda client=client: client, "127.0.0.1", router.port
            )
            client.send(chat(next(_numbers), TOKENS, 10_000, 1.0))
            if await client.accepted != 200:
                sys.exit(f"{router.name} refused a stream; see {LOGS}")

    await asyncio.gather(*(open_streams() for _ in range(AT_ONCE)))
    await asyncio.sleep(3)  # each stream has a chunk a second
    held = router.process.resident_bytes()
    if any(client.transport.is_closing() for client in clients):
        sys.exit(f"{router.name} dropped a stream; see {LOGS}")
    for client in clients:
        client.transport.abort()
    return held


async def take_turn(router):
    figures = {SHORT: (await cpu_of_a_chat(router, CHATS[1], 1))[0]}
    figures[LONG], figures[READS] = await cpu_of_a_chat(router, CHATS[100], 100)
    figures[f"Memory at {AT_ONCE} streams"] = router.process.resident_bytes()
    for tokens, requests in TIMED.items():
        row = f"Delay added to the first token, {tokens:,} prompt tokens"
        figures[row] = await added_delay(router, tokens, requests)
    return figures


async def measure(routers, turns):
    """Each row's figure for each router."""
    for router in routers:
        await wait_until_serving(router.port)
    await asyncio.sleep(1)  # for them to find the second engine, and to finish starting
    for router in routers:
        await cpu_of_a_chat(router, 320, 2)
    taken = [[await take_turn(router) for router in routers] for _ in range(turns)]
    table = {}
    for row in taken[0][0]:
        # Memory is the least of any turn, as the later ones follow the long prompts.
        summary = min if row.startswith("Memory") else median if row.startswith("Delay") else mean
        table[row] = [summary(each[row] for each in column) for column in zip(*taken, strict=True)]
    table[f"Memory at {STREAMS:,} streams"] = [await memory_with_streams(router) for router in routers]
    return table


def cell(row, value):
    if row.startswith("Memory"):
        return f"{value / 1e6:.0f} MB"
    return f"{value:.0f}" if row == READS else f"{value * 1e3:.2f} ms"


def print_table(table):
    print(f"| | {' | '.join(NAMES)} | kvbus / vllm-router | kvbus / smg |\n|---|{'--:|' * 5}")
    for row, (own, *peers) in table.items():
        ratios = ["" if row == READS or peer <= 0 else f"{own / peer:.2f}" for peer in peers]
        print(f"| {' | '.join([row, *(cell(row, value) for value in (own, *peers)), *ratios])} |")
    long, short = table[LONG][0] / min(table[LONG][1:]), table[SHORT][0] / table[SHORT][1]
    print(f"\n100 chunks: {long:.2f} of the cheaper peer's CPU")
    print(f"1 chunk: {short:.2f} of vllm-router's CPU")
    if min(table[READS]) < 90:
        print("A router merged chunks, and so looks cheaper than it is. Run this on an idle machine.")
    print(f"{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=6)
    turns = max(parser.parse_args().turns, 1)
    with Processes(LOGS) as processes:
        start_engines(processes)
        await wait_until_serving(PORTS[0])
        routers = [start_router(processes, name, port) for port, name in enumerate(NAMES, 8090)]
        print_table(await measure(routers, turns))


if __name__ == "__main__":
    unwind_on_sigterm()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main())
