"""What the servers of both engines have in common."""

import threading
import time
from collections.abc import Sequence
from typing import Self

import zmq

from harness import BUILD
from harness.client import Body, fetch
from harness.processes import Processes, Variables
from harness.router import workers
from harness.tap import TapClient
from harness.waiting import until

MODELS = BUILD / "models"  # models.py writes them
NIXL_VARIABLES = {"PYTHONPATH": str(BUILD / "nixl"), "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
_START_SECONDS = 900
_END_OF_REPLAY = b"\xff" * 8
_PROMPT_FIELDS = ("prompt", "messages", "tools", "input_ids")


def http_port(number: int) -> int:
    return 8000 + number


def events_port(number: int) -> int:
    """Server 0 has the engines' default."""
    return 5557 + 10 * number


class Server:
    """A real engine's server. It is started at once, so that several can start together; `wait` for each.

    Attributes:
        name: That of its worker in kvbus.
        batches: The ZMQ frames of each batch of events that `read_events` has fetched.
    """

    def __init__(
        self,
        processes: Processes,
        command: Sequence[object],
        variables: Variables,
        *,
        address: str,
        number: int,
        replay_ports: Sequence[int],
    ) -> None:
        self.name = f"{address}:{http_port(number)}"
        self.url = f"http://{self.name}"
        self.batches: list[list[bytes]] = []
        self._next_batches = {f"tcp://{address}:{port}": 0 for port in replay_ports}
        self._tap_readers: list[TapClient] = []
        self._tap_lock = threading.Lock()
        self._unread_batches = 0  # those that the router had applied when `follow` was called
        self._launch = lambda: processes.launch("engine", *command, env=variables)
        self.process = self._launch()

    def wait(self) -> Self:
        self.process.wait_until(lambda: fetch(f"{self.url}/v1/models"), _START_SECONDS)
        return self

    def restart(self) -> None:
        self.wait_for_router()  # or it would never count the last batches
        self.process.stop()
        self._next_batches = dict.fromkeys(self._next_batches, 0)
        self.process = self._launch()
        self.wait()

    def tokens_of(self, body: Body) -> list[int]:
        if isinstance(body.get("prompt"), list):
            return body["prompt"]
        prompt = {key: body[key] for key in _PROMPT_FIELDS if key in body}
        return fetch(f"{self.url}/tokenize", prompt).json["tokens"]

    def listed_taps(self) -> list[Body]:
        """Each rank's entry in the listing of taps."""
        return fetch(f"{self.url}/kvbus/tap").json["ranks"]

    def follow(self) -> None:
        """Take `batches` from the taps from now on. The engine must be idle, and the router up to date."""
        self._next_batches = {}
        with self._tap_lock:
            for reader in self._tap_readers:
                reader.close()
            self._tap_readers = [TapClient(rank) for rank in self.listed_taps()]
            self.batches = [frames for reader in self._tap_readers for frames in reader.snapshot()]
        threading.Thread(target=self._stay_subscribed, args=[self._tap_readers], daemon=True).start()
        # The router's snapshot is of the same cache, but it may have come in other parts.
        self._unread_batches = self._applied() - len(self.batches)

    def read_events(self) -> None:
        """Add the new batches of each rank to `batches`, from its tap or its replay socket."""
        with self._tap_lock:
            for reader in self._tap_readers:
                self.batches += reader.new_messages()
        for endpoint, first in self._next_batches.items():
            with zmq.Context.instance().socket(zmq.DEALER) as socket:
                socket.rcvtimeo = 60_000
                socket.linger = 0
                socket.connect(endpoint)
                socket.send_multipart([b"", first.to_bytes(8)])
                while (frames := socket.recv_multipart())[-2] != _END_OF_REPLAY:
                    self._next_batches[endpoint] = int.from_bytes(frames[-2]) + 1
                    # If the replay has no topic, its empty first frame serves as one.
                    self.batches.append(frames[-3:])

    def wait_for_router(self) -> None:
        """Wait until the router has applied every batch that the server has published."""
        self.read_events()
        wanted = self._unread_batches + len(self.batches)
        until(lambda: self._applied() >= wanted, f"the router to apply the events of {self.name}", 60)

    def _stay_subscribed(self, readers: list[TapClient]) -> None:
        """On a busy CPU, one request can take longer than a tap waits for a silent reader."""
        process = self.process
        while process.poll() is None:
            with self._tap_lock:
                if readers is not self._tap_readers:
                    return
                for reader in readers:
                    reader.acknowledge()
            time.sleep(1)

    def _applied(self) -> int:
        ranks = [each for name, each in workers().items() if name.partition("/")[0] == self.name]
        return sum(each["counters"].get("batches", 0) for each in ranks)
