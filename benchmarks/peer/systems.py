"""Each system as its users run it: real processes between engines' sockets and `POST /query`."""

import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import zmq

from benchmarks.events import VLLM, Layout, batch

MODEL = "m"
_ports = itertools.count(20_000, 2)  # this network namespace is ours alone
_markers = itertools.count(1)


def new_port() -> int:
    return next(_ports)


def until(condition: Callable[[], Any], pause: float = 0.002, patience: float = 60) -> None:
    deadline = time.monotonic() + patience
    while True:
        with suppress(ConnectionError):
            if condition():
                return
        if time.monotonic() > deadline:
            raise TimeoutError("a system did not give the expected answer")
        time.sleep(pause)


class Process(subprocess.Popen[str]):
    def __init__(self, *command: object, **environment: str) -> None:
        pipe, log = subprocess.PIPE, Path("build/bench/processes.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as errors:
            arguments = list(map(str, command))
            super().__init__(
                arguments, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=os.environ | environment
            )

    def cpu(self) -> float:
        """Seconds, on all its threads."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def memory(self, key: str = "VmRSS") -> int:
        return 1024 * int(Path(f"/proc/{self.pid}/status").read_text().split(f"{key}:")[1].split()[0])

    def received(self) -> int:
        """Bytes, on its open TCP connections."""
        listing = subprocess.run(["ss", "-tinpHO"], capture_output=True, text=True, check=True).stdout
        return sum(map(int, re.findall(rf"pid={self.pid},.*bytes_received:(\d+)", listing)))

    def reset_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def ask(self, *command: object) -> Any:
        """Of benchmarks.peer.consumer."""
        print(json.dumps(command), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()


def python(module: str, *arguments: object, **environment: str) -> Process:
    return Process(sys.executable, "-m", module, *arguments, **environment)


class Engines(ExitStack):
    """A publisher for each worker."""

    def __init__(self, workers: int, layout: Layout = VLLM) -> None:
        super().__init__()
        self.layout = layout
        self.endpoints = [f"tcp://127.0.0.1:{new_port()}" for _ in range(workers)]
        self._sockets, self._sent = [], [0] * workers
        for endpoint in self.endpoints:
            socket = self.enter_context(zmq.Context.instance().socket(zmq.XPUB))
            socket.sndhwm, socket.linger, socket.rcvtimeo = 0, 0, 60_000
            socket.bind(endpoint)
            self._sockets.append(socket)

    def wait_for_subscribers(self) -> None:
        for socket in self._sockets:
            socket.recv()

    def send(self, worker: int, payload: bytes) -> None:
        self._sockets[worker].send_multipart([b"", self._sent[worker].to_bytes(8), payload])
        self._sent[worker] += 1

    def mark(self, workers: Iterable[int]) -> list[int]:
        """Store a new block on these workers. Once its prompt matches, all that came before has been applied."""
        number = next(_markers)
        tokens = [2**30 + number] * self.layout.block_size
        stores = self.layout.stores([self.layout.first_hash(tokens) or 2**63 + number], None, tokens)
        for worker in workers:
            self.send(worker, batch(stores))
        return [*tokens, 0]


class Service(ExitStack):
    """Something that answers `POST /query`."""

    name: str
    server: Process
    processes: list[Process]

    def __init__(self) -> None:
        super().__init__()
        self.port = new_port()
        self._http = http.client.HTTPConnection("127.0.0.1", self.port)
        self.callback(self._http.close)

    def post(self, path: str, body: bytes) -> Any:
        try:
            self._http.request("POST", path, body, {"Content-Type": "application/json"})
            return json.loads(self._http.getresponse().read())
        except ConnectionError:
            self._http.close()
            raise

    def query(self, tokens: list[int]) -> dict[int, int]:
        scores = self.post("/query", query_body(tokens)).get("scores", {})
        return {int(worker): ranks["0"] for worker, ranks in scores.items()}

    def catch_up(self, engines: Engines, workers: Iterable[int], pause: float = 0.002) -> list[int]:
        marked = list(workers)
        prompt = engines.mark(marked)
        until(lambda: len(self.query(prompt)) == len(marked), pause)
        return prompt

    def cpu(self) -> float:
        return sum(process.cpu() for process in self.processes)

    def memory(self) -> int:
        return sum(process.memory() for process in self.processes)


def query_body(tokens: list[int], **more: object) -> bytes:
    return json.dumps({"model_name": MODEL, "token_ids": tokens, **more}, separators=(",", ":")).encode()


class Dynamo(Service):
    name = "Dynamo"

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        block_size = engines.layout.block_size
        workers = ",".join(f"{number}={endpoint}" for number, endpoint in enumerate(engines.endpoints))
        flags = ["--port", self.port, "--block-size", block_size, "--model-name", MODEL, "--workers", workers]
        self.server = self.enter_context(python("dynamo.indexer", *flags, PYTHONPATH=os.environ["DYNAMO"]))
        self.processes = [self.server]


class Kvbus(Service):
    name = "kvbus"

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        self.bus = f"tcp://127.0.0.1:{new_port()}"
        self.bridge = self.enter_context(start_bridge(self.bus, engines))
        self.server = self.enter_context(python("kvbus", "router", "--bus", self.bus, "--port", self.port))
        self.processes = [self.bridge, self.server]


def start_bridge(bus: str, engines: Engines, model: str = MODEL, prefix: str = "") -> Process:
    path = Path(f"build/bench/{model}.toml")
    path.parent.mkdir(parents=True, exist_ok=True)
    table = '[[worker]]\nengine = "{}"\nname = "{}"\nmodel = "{}"\nevents = "{}"\n'
    engine, endpoints = engines.layout.engine, enumerate(engines.endpoints)
    path.write_text("".join(table.format(engine, f"{prefix}{n}", model, each) for n, each in endpoints))
    return python("kvbus", "bridge", "--config", path, "--bus", bus)


def start_consumer(bus: str, *models: str) -> Process:
    """Started, but not yet connected."""
    process = python("benchmarks.peer.consumer", bus, *models)
    process.ask("hello")
    return process
