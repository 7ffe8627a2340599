"""Measures the routers in turn, round after round, and prints the table of docs/performance.md."""

import argparse
import asyncio
import os
import resource
import signal
import sys
from contextlib import closing, suppress
from itertools import count
from statistics import median

import uvloop

from benchmarks.proxy.clients import Client, chat
from benchmarks.proxy.engine import PORTS
from benchmarks.proxy.routers import LOGS, NAMES, start_engines, start_router

PORT = 8090
AT_ONCE, TOKENS, PACE = 32, 2000, 0.01
CHATS = {1: 3200, 100: 320}  # in one round, by their number of chunks
TIMED = {2000: 300, 100_000: 60}  # requests in one round, by their number of tokens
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
        with closing((client := await Client.connect(PORT)).transport):
            while requests:
                await client.ask(requests.pop(), chunks)
                reads.append(client.reads)
                if router.name == "kvbus" and b"x-kvbus-predicted-tokens" not in client.headers:
                    sys.exit(f"kvbus did not route by tokens, which would make it look cheaper; see {LOGS}")

    before = router.cpu_seconds()
    await asyncio.gather(*map(talk, range(AT_ONCE)))
    return (router.cpu_seconds() - before) / chats, sum(reads) / chats


async def added_delay(tokens, requests):
    """The median time to the first token through the router, less that straight from an engine."""
    clients, times = [await Client.connect(port) for port in (PORT, PORTS[0])], ([], [])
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
                lambda client=client: client, "127.0.0.1", PORT
            )
            client.send(chat(next(_numbers), TOKENS, 10_000, 1.0))
            if await client.accepted != 200:
                sys.exit(f"{router.name} refused a stream; see {LOGS}")

    await asyncio.gather(*(open_streams() for _ in range(AT_ONCE)))
    await asyncio.sleep(3)  # each stream has a chunk a second
    held = router.resident_bytes()
    if any(client.transport.is_closing() for client in clients):
        sys.exit(f"{router.name} dropped a stream; see {LOGS}")
    for client in clients:
        client.transport.abort()
    return held


async def measure(name):
    """One round for one router, in a new process, so that no other is running meanwhile."""
    with start_engines():
        await wait_until_serving(PORTS[0])
        with start_router(name, PORT) as router:
            await wait_until_serving(PORT)
            await asyncio.sleep(1)  # for it to find the second engine, and to finish starting
            await cpu_of_a_chat(router, 320, 2)
            figures = {SHORT: (await cpu_of_a_chat(router, CHATS[1], 1))[0]}
            figures[LONG], figures[READS] = await cpu_of_a_chat(router, CHATS[100], 100)
            at_rest = router.resident_bytes()
            with_streams = await memory_with_streams(router)
            await asyncio.sleep(1)  # for it to close those
            for tokens, requests in TIMED.items():
                figures[f"Delay added to the first token, {tokens:,} prompt tokens"] = await added_delay(
                    tokens, requests
                )
            return figures | {
                f"Memory at {AT_ONCE} streams": at_rest,
                f"Memory at {STREAMS:,} streams": with_streams,
            }


def cell(row, value):
    if row.startswith("Memory"):
        return f"{value / 1e6:.0f} MB"
    return f"{value:.0f}" if row == READS else f"{value * 1e3:.2f} ms"


def print_table(rounds):
    """Each figure is the median of the rounds."""
    table = {
        row: [median(each[row] for each in rounds[name]) for name in NAMES] for row in rounds[NAMES[0]][0]
    }
    print(f"| | {' | '.join(NAMES)} | kvbus / vllm-router | kvbus / smg |\n|---|{'--:|' * 5}")
    for row, (own, *peers) in table.items():
        ratios = ["" if row == READS or peer <= 0 else f"{own / peer:.2f}" for peer in peers]
        print(f"| {' | '.join([row, *(cell(row, value) for value in (own, *peers)), *ratios])} |")
    long, short = table[LONG][0] / min(table[LONG][1:]), table[SHORT][0] / table[SHORT][1]
    print(f"\n100 chunks: {long:.2f} of the cheaper peer's CPU; the target is at most 0.8")
    print(f"1 chunk: {short:.2f} of vllm-router's CPU; the target is at most 1")
    if min(table[READS]) < 90:
        print("A router merged chunks, and so looks cheaper than it is. Run this on an idle machine.")
    print(f"{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = {name: [] for name in NAMES}
    for number in range(max(parser.parse_args().rounds, 1)):
        for name in NAMES:
            rounds[name].append(figures := await measure(name))
            shown = ", ".join(cell(row, value) for row, value in figures.items())
            print(f"round {number + 1}, {name}: {shown}", file=sys.stderr)
    print_table(rounds)


if __name__ == "__main__":
    LOGS.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the routers are stopped too
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(main())
