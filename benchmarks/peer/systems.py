"""Each system as its users run it: real processes between engines' sockets and `POST /query`."""

import http.client
import itertools
import json
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import zmq

from benchmarks.events import VLLM, Layout, batch
from harness import BUILD
from harness.processes import KVBUS, Process, toml
from harness.waiting import until

MODEL = "m"
DYNAMO = BUILD / "dynamo"
LOGS = BUILD / "bench"
_ports = itertools.count(20_000, 2)  # this network namespace is ours alone
_markers = itertools.count(1)


def new_port() -> int:
    return next(_ports)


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
        self._http.request("POST", path, body, {"Content-Type": "application/json"})
        return json.loads(self._http.getresponse().read())

    def query(self, tokens: list[int]) -> dict[int, int]:
        scores = self.post("/query", query_body(tokens)).get("scores", {})
        return {int(worker): ranks["0"] for worker, ranks in scores.items()}

    def catch_up(self, engines: Engines, workers: Iterable[int], pause: float = 0.002) -> list[int]:
        marked = list(workers)
        prompt = engines.mark(marked)
        until(lambda: len(self.query(prompt)) == len(marked), f"{self.name} to catch up", 60, pause)
        return prompt

    def cpu(self) -> float:
        return sum(process.cpu_seconds() for process in self.processes)

    def memory(self) -> int:
        return sum(process.resident_bytes() for process in self.processes)


def query_body(tokens: list[int], **more: object) -> bytes:
    return json.dumps({"model_name": MODEL, "token_ids": tokens, **more}, separators=(",", ":")).encode()


class Dynamo(Service):
    name = "Dynamo"

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        block_size = engines.layout.block_size
        workers = ",".join(f"{number}={endpoint}" for number, endpoint in enumerate(engines.endpoints))
        flags = ["--port", self.port, "--block-size", block_size, "--model-name", MODEL, "--workers", workers]
        command = [sys.executable, "-m", "dynamo.indexer", *flags]
        self.server = self.enter_context(
            Process(command, LOGS / "dynamo.log", env={"PYTHONPATH": str(DYNAMO)})
        )
        self.server.wait_for_port(self.port)
        self.processes = [self.server]


class Kvbus(Service):
    name = "kvbus"

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        self.bus = f"tcp://127.0.0.1:{new_port()}"
        self.bridge = self.enter_context(start_bridge(self.bus, engines))
        command = [*KVBUS, "router", "--bus", self.bus, "--port", self.port]
        self.server = self.enter_context(Process(command, LOGS / "router.log"))
        self.server.wait_for_port(self.port)
        self.processes = [self.bridge, self.server]


class OwnBridge(Service):
    """One process, as `kvbus router vllm=...` is. Its bridge serves a bus too."""

    name = "kvbus with its own bridge"

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        config = _write_config(f"tcp://127.0.0.1:{new_port()}", engines)
        command = [*KVBUS, "router", "--config", config, "--port", self.port]
        self.server = self.enter_context(Process(command, LOGS / "router.log"))
        self.server.wait_for_port(self.port)
        self.processes = [self.server]


def start_bridge(bus: str, engines: Engines, model: str = MODEL, prefix: str = "") -> Process:
    path = _write_config(bus, engines, model, prefix)
    return Process([*KVBUS, "bridge", "--config", path], path.with_suffix(".log"))


def _write_config(bus: str, engines: Engines, model: str = MODEL, prefix: str = "") -> Path:
    workers = [
        {"engine": engines.layout.engine, "name": f"{prefix}{number}", "model": model, "events": endpoint}
        for number, endpoint in enumerate(engines.endpoints)
    ]
    path = LOGS / f"bridge-{model}.toml"
    path.write_text(toml({"bus": bus}, workers))
    return path


def start_consumer(bus: str, *models: str) -> Process:
    """Started, but not yet connected."""
    command = [sys.executable, "-m", "benchmarks.peer.consumer", bus, *models]
    process = Process(command, LOGS / f"consumer-{'-'.join(models) or 'all'}.log", answers=True)
    process.ask("hello")
    return process
