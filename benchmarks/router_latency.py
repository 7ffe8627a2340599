"""`kvbus router` beside Dynamo's indexer on one event stream, and the proxy's cost: make bench-router

Dynamo's indexer listens on every interface, so run this only in a network namespace, as that target does.
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

from harness.ports import free_ports
from harness.processes import Processes, toml
from harness.waiting import listening, until
from support.engines import ZmqEngine
from support.rig import MODEL
from support.serving import Router, Server
from support.vllm import batch, removed, stored, worker

BLOCK, WORKERS, CAPACITY = 16, 8, 150
ROUNDS, PROBES = 10, 200
LENGTHS = (1024, 12_288, 131_072)
DYNAMO = "import sys; from dynamo.llm import run_kv_indexer; run_kv_indexer(sys.argv[1:])"


class Client:
    """One kept connection to a process."""

    def __init__(self, port: int, pid: int) -> None:
        self._connection, self._pid = http.client.HTTPConnection("127.0.0.1", port), pid

    def post(self, path: str, body: bytes) -> bytes:
        self._connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        assert response.status < 300, response.read()
        return response.read()

    def query(self, tokens: Sequence[int], adapter: str | None = None) -> Any:
        body = {"model_name": MODEL, "token_ids": tokens, "lora_name": adapter}
        return json.loads(self.post("/query", json.dumps(body).encode()))

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self._pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

    def time(self, path: str, body: dict[str, Any], count: int) -> tuple[float, float]:
        """The median wall time and the server's mean CPU time, in microseconds."""
        data, walls, before = json.dumps(body, separators=(",", ":")).encode(), [], self.cpu_seconds()
        for _ in range(count):
            start = time.perf_counter()
            self.post(path, data)
            walls.append(time.perf_counter() - start)
        return statistics.median(walls) * 1e6, (self.cpu_seconds() - before) / count * 1e6


class Cache:
    """Full attention, evicting the leaf that was used longest ago."""

    def __init__(self, engine: ZmqEngine) -> None:
        self.engine, self._held = engine, OrderedDict[int, None]()

    def serve(self, tokens: list[int], adapter: str | None, capacity: int = CAPACITY) -> None:
        names = [hash(adapter)]
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            names.append(hash((names[-1], *tokens[start : start + BLOCK])) % 2**63)
        names, events = names[1:], []
        held = sum(name in self._held for name in names)
        if new := names[held:]:
            covered, parent = tokens[held * BLOCK : len(names) * BLOCK], names[held - 1] if held else None
            events.append(stored(new, covered, parent, lora_name=adapter))
        for name in reversed(names):
            self._held[name] = None
            self._held.move_to_end(name)
        if evicted := [self._held.popitem(last=False)[0] for _ in range(len(self._held) - capacity)]:
            events.append(removed(*evicted))
        self.engine.publish(batch(*events))


def settle(caches: Sequence[Cache], clients: Sequence[Client], random: Random) -> None:
    marker = [random.randrange(128_000) for _ in range(BLOCK)]
    for cache in caches:
        cache.serve(marker, None, capacity=2**30)
    until(lambda: all(len(client.query(marker)["scores"]) == len(caches) for client in clients))


def compare_scores(caches: Sequence[Cache], ours: Client, theirs: Client, random: Random) -> bool:
    prompts: list[tuple[list[int], str | None]] = [([], None), ([], "sql")]

    def prompt() -> tuple[list[int], str | None]:
        earlier, adapter = random.choice(prompts[:2] + prompts[-30:])
        more = [random.randrange(128_000) for _ in range(random.randrange(200))]
        return earlier[: random.randint(len(earlier) // 2, len(earlier))] + more, adapter

    same = hits = 0
    for _ in range(ROUNDS):
        for _ in range(200):
            prompts.append(prompt())
            random.choice(caches).serve(*prompts[-1])
        settle(caches, (ours, theirs), random)
        for _ in range(PROBES):
            probe = random.choice((prompt(), random.choice(prompts[-200:])))
            answer = theirs.query(*probe)
            same, hits = same + (ours.query(*probe) == answer), hits + bool(answer["scores"])
    print(f"{same} of {ROUNDS * PROBES} answers are the same as Dynamo's; {hits} of its answers are hits")
    return same == ROUNDS * PROBES


def time_queries(caches: Sequence[Cache], ours: Client, theirs: Client, random: Random) -> None:
    print("/query, as median wall / server CPU in microseconds; best of 3 rounds")
    for length in LENGTHS:
        tokens = [random.randrange(128_000) for _ in range(length)]
        caches[0].serve(tokens, None, capacity=2**30)
        settle(caches, (ours, theirs), random)
        body, count = {"model_name": MODEL, "token_ids": tokens}, min(300, 3_000_000 // length)
        rounds = [[client.time("/query", body, count) for client in (ours, theirs)] for _ in range(3)]
        (wall, cpu), (peer_wall, peer_cpu) = (
            map(min, zip(*each, strict=True)) for each in zip(*rounds, strict=True)
        )
        print(
            f"{length:>7} tokens: kvbus {wall:.0f} / {cpu:.0f}, Dynamo {peer_wall:.0f} / {peer_cpu:.0f}, "
            f"CPU ratio {cpu / peer_cpu:.2f}"
        )


def time_proxy(processes: Processes, stack: ExitStack) -> None:
    engine = Server()
    stack.callback(engine.stop)
    router = Router(processes, f"vllm={engine.url}").wait_for(1)
    direct, proxied = Client(engine.port, os.getpid()), Client(router.port, router.process.pid)
    print("the proxy before a stand-in, as added median wall / router CPU in microseconds; best of 3 rounds")
    for label, path, body in (
        ("ids", "/v1/completions", {"prompt": list(range(1024))}),
        ("chat", "/v1/chat/completions", {"messages": [{"role": "user", "content": "x" * 1003}]}),
    ):
        rounds = [
            [each.time(path, body | {"model": MODEL}, 200) for each in (direct, proxied)] for _ in range(3)
        ]
        (plain, _), (wall, cpu) = (map(min, zip(*each, strict=True)) for each in zip(*rounds, strict=True))
        print(f"1,024 tokens as {label}: {wall - plain:.0f} / {cpu:.0f}")


def main() -> None:
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit("this machine's network is in reach; run `make bench-router`")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes, random, port = stack.enter_context(Processes(folder)), Random(0), free_ports(1)
        caches = [Cache(stack.enter_context(ZmqEngine())) for _ in range(WORKERS)]
        tables = [worker(each.engine, f"w{at}", instance_id=at) for at, each in enumerate(caches)]
        (folder / "kvbus.toml").write_text(toml({}, tables))
        router = Router(processes, "--config", folder / "kvbus.toml").wait_for(WORKERS)
        listed = ",".join(f"{at}={each.engine.events}" for at, each in enumerate(caches))
        arguments = f"--port {port} --block-size {BLOCK} --model-name {MODEL} --workers {listed}".split()
        environment = os.environ | {"PYTHONPATH": "build/dynamo", "DYN_LOG": "error"}
        peer = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", DYNAMO, *arguments], env=environment)
        )
        stack.callback(peer.kill)
        until(lambda: listening(port))
        for cache in caches * 2:
            cache.engine.wait_for_subscriber()
        clients = Client(router.port, router.process.pid), Client(port, peer.pid)
        same = compare_scores(caches, *clients, random)
        time_queries(caches, *clients, random)
        time_proxy(processes, stack)
    sys.exit(not same)


if __name__ == "__main__":
    main()
