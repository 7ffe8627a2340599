"""How long one large worker stops a bridge: make bench PART=pauses

A real bridge follows a worker with 10 million one-token blocks, or ARGS million, and sends a heartbeat every 10 ms.
For each long operation on that worker, this prints the longest gap between heartbeats, and the CPU time that the
bridge's event loop used in it. The second figure is the one to trust on a busy machine.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from harness.ports import free_endpoint
from harness.processes import Processes, toml
from kvbus.stream import codec
from kvbus.stream.messages import Fetch, Heartbeat
from support.engines import ZmqEngine
from support.vllm import CLEARED, batch, stored, worker

CHAIN = 50_000  # blocks in each batch


class Bench:
    def __init__(self, engine: ZmqEngine, folder: Path, processes: Processes, chains: int) -> None:
        self.engine, self.chains, self.state = engine, chains, folder / "state"
        self.bus, self.table = free_endpoint(), worker(engine, replay=True)
        self.settings = {"heartbeat": 0.01, "checkpoint": str(self.state)}
        self.bridge = processes.bridge(self.bus, self.table, **self.settings)
        self.stream = zmq.Context.instance().socket(zmq.SUB)
        self.stream.rcvhwm = 0
        self.stream.subscribe(b"stream/")
        self.stream.connect(self.bus)
        engine.wait_for_subscriber()

    def watch(self, what: str, done: Callable[[Heartbeat], bool]) -> None:
        """Follow the heartbeats until one is live and `done`."""
        started, last_sent, last_cpu, gap, cpu = time.monotonic(), None, self._loop_cpu(), 0.0, 0.0
        while True:
            for beat in codec.decode(self.stream.recv_multipart()[1]):
                if isinstance(beat, Heartbeat) and beat.sent:
                    used = self._loop_cpu()
                    gap, cpu = max(gap, beat.sent - (last_sent or beat.sent)), max(cpu, used - last_cpu)
                    last_sent, last_cpu = beat.sent, used
                    if beat.description.state == "live" and done(beat):
                        print(
                            f"{what:28} {time.monotonic() - started:9.1f} {1000 * gap:9.0f} {1000 * cpu:9.0f}"
                        )
                        return

    def fill(self) -> None:
        """One batch at a time, so that making them does not keep this process from watching."""
        numbers = iter(range(self.chains))
        sent = 0

        def done(beat: Heartbeat) -> bool:
            nonlocal sent
            if beat.count >= sent and (number := next(numbers, None)) is not None:
                first = (number + 1) << 24
                self.engine.publish(
                    batch(stored(list(range(first, first + CHAIN)), [number] * CHAIN, block_size=1))
                )
                sent += CHAIN
            return beat.count == self.chains * CHAIN

        self.watch("filling", done)

    def saved_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.state.glob("*.checkpoint"))

    def _loop_cpu(self) -> float:
        return (
            int(Path(f"/proc/{self.bridge.pid}/task/{self.bridge.pid}/schedstat").read_text().split()[0])
            / 1e9
        )


def main(millions: int, folder: Path) -> None:
    with ZmqEngine(keep=1) as engine, Processes(folder) as processes:
        bench = Bench(engine, folder, processes, millions * 1_000_000 // CHAIN)
        blocks = bench.chains * CHAIN
        print(f"{f'{blocks:,} blocks':28} {'took, s':>9} {'gap, ms':>9} {'CPU, ms':>9}")
        bench.fill()
        bench.watch("a checkpoint", lambda _: bench.saved_bytes() > 33 * blocks)

        asker = zmq.Context.instance().socket(zmq.DEALER)
        host, _, port = bench.bus.rpartition(":")
        asker.connect(f"{host}:{int(port) + 1}")
        asker.send(codec.encode_one(Fetch("w", 0, 0, 0)))
        bench.watch("a snapshot", lambda _: bool(asker.poll(0)))

        edited = bench.table | {"instance_id": 1}
        bench.bridge.config.write_text(toml({"bus": bench.bus} | bench.settings, [edited]))
        bench.watch(
            "an edit of its settings", lambda beat: beat.description.instance_id == 1 and beat.count > 0
        )

        engine.publish(batch(), lose=True)
        engine.publish(batch())
        bench.watch("a loss", lambda beat: beat.count == 0)
        bench.fill()
        engine.publish(batch(CLEARED))
        bench.watch("a clear", lambda beat: beat.count == 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 10, Path(scratch))
