"""What the tap costs vLLM's real scheduler: time, memory, and the pause for a snapshot. It runs in vLLM's environment.

There is no model, so the scheduler's own work is all that is timed. Engines with and without the tap get the same
requests, and take their steps in turn, so that a busy machine slows them alike. Readers are in other processes.
"""

import gc
import json
import random
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import harness.recorders.vllm  # noqa: F401 (it sets vLLM's environment, so it comes first)

# isort: split
import vllm

from harness.ports import free_endpoint
from harness.recorders.vllm.engine import Engine
from harness.recorders.vllm.layouts import Group, Layout
from harness.traffic import Prompt
from kvbus_vllm_tap.tap import Tap

MOST_ADDED_TIME = 0.03
MOST_BYTES_PER_TOKEN = 16
LONGEST_PAUSE = 0.010
BLOCK_SIZE = 16
BLOCKS = 66_000  # a little over a million tokens
SNAPSHOTS = 5
LAYOUT = Layout("", (Group("full", BLOCK_SIZE),), BLOCKS, length_unit=1024, most_running=128)

_STOCK_READER = """
import sys, zmq
socket = zmq.Context().socket(zmq.SUB)
socket.subscribe(b"")
socket.connect(sys.argv[1])
print(flush=True)
while True:
    socket.recv_multipart()
"""
_TAP_READER = """
import json, sys
from harness.tap import TapClient
client = TapClient(json.loads(sys.argv[1]))
print(sum(len(frames[2]) for frames in client.snapshot()), flush=True)
while sys.argv[2] == "follow":
    client.snapshot()  # it returns at each heartbeat
"""


class Workload(NamedTuple):
    name: str
    prompt: tuple[int, int]  # the bounds of the tokens that follow a shared system prompt
    reply: tuple[int, int]
    requests: int


WORKLOADS = (
    Workload("chats: prompts of 2,000 tokens, replies of 200", (500, 2500), (100, 300), 500),
    Workload("documents: prompts of 8,000 tokens, replies of 8", (4000, 11000), (4, 12), 200),
    Workload("long replies: prompts of 600 tokens, replies of 1,000", (20, 200), (800, 1200), 128),
)


def requests_of(workload: Workload) -> Iterator[tuple[Prompt, int]]:
    rng = random.Random(1)
    systems = [rng.choices(range(200), k=500) for _ in range(8)]
    for _ in range(workload.requests):
        tokens = rng.choice(systems) + rng.choices(range(200), k=rng.randint(*workload.prompt))
        yield Prompt().plus("user", tokens), rng.randint(*workload.reply)


def start_reader(stack: ExitStack, program: str, *arguments: str) -> "subprocess.Popen[bytes]":
    process = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE)
    )
    stack.callback(process.kill)
    return process


class TimedEngine(Engine):
    """Counts the CPU time of the scheduler's methods, and of the threads that send its events."""

    def __init__(self, stack: ExitStack, *, stock: bool, tap: bool) -> None:
        earlier_threads = set(threading.enumerate())
        endpoint = free_endpoint()
        super().__init__(LAYOUT, endpoint.replace("127.0.0.1", "*") if stock else None)
        self.tap = Tap(self.scheduler, vllm.__version__) if tap else None
        stack.callback(self.scheduler.shutdown)
        if stock:
            start_reader(stack, _STOCK_READER, endpoint).stdout.readline()
        if self.tap:
            start_reader(stack, _TAP_READER, json.dumps(self.tap.describe()), "follow").stdout.readline()
        self.scheduler_seconds = 0.0
        self.threads = set(threading.enumerate()) - earlier_threads
        for method in ("add_request", "schedule", "update_from_output"):
            setattr(self.scheduler, method, self._timed(getattr(self.scheduler, method)))

    @property
    def all_seconds(self) -> float:
        clocks = (time.pthread_getcpuclockid(thread.ident) for thread in self.threads)
        return self.scheduler_seconds + sum(map(time.clock_gettime, clocks))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments)
            self.scheduler_seconds += time.thread_time() - started
            return result

        return timed


def serve(engines: list[TimedEngine], workload: Workload) -> None:
    def step() -> None:
        for engine in random.sample(engines, len(engines)):
            engine.step()
            time.sleep(0.0002)  # the forward pass, in which the other threads run

    first = engines[0].scheduler
    for number, (prompt, reply) in enumerate(requests_of(workload)):
        for engine in engines:
            engine.scheduler.add_request(engine.request(f"{workload.name} {number}", prompt, reply))
        while first.get_num_unfinished_requests() > LAYOUT.most_running:
            step()
    while first.has_requests():
        step()
    assert not any(engine.tap and "off" in engine.tap.describe() for engine in engines), "the tap is off"


def measure_time() -> bool:
    print("\nCPU time against stock events, with a full cache: the scheduler's thread, and all threads")
    print(f"{'':56}{'stock':>8}{'no events':>18}{'tap':>18}{'tap and stock':>18}")
    is_met = True
    with ExitStack() as stack:
        choices = ((True, False), (False, False), (False, True), (True, True))
        engines = [TimedEngine(stack, stock=stock, tap=tap) for stock, tap in choices]
        gc.freeze()  # as vLLM does once it has started
        serve(engines, WORKLOADS[1]._replace(name="filling", requests=160))
        for workload in WORKLOADS:
            before = [(each.scheduler_seconds, each.all_seconds) for each in engines]
            serve(engines, workload)
            stock, *others = [
                (each.scheduler_seconds - own, each.all_seconds - whole)
                for each, (own, whole) in zip(engines, before, strict=True)
            ]
            added = [(own / stock[0] - 1, whole / stock[1] - 1) for own, whole in others]
            print(
                f"{workload.name:56}{stock[0]:6.2f} s"
                + "".join(f"{own:+10.1%}{whole:+8.1%}" for own, whole in added)
            )
            is_met &= max(added[1]) <= MOST_ADDED_TIME
    return is_met


def measure_memory_and_pause() -> bool:
    with ExitStack() as stack:
        tracemalloc.start()
        engine = TimedEngine(stack, stock=False, tap=True)
        gc.freeze()
        serve([engine], WORKLOADS[0]._replace(reply=(10, 50), requests=1000))
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/kvbus_vllm_tap/*")])
        tracemalloc.stop()
        tokens = BLOCK_SIZE * len(engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)
        per_token = sum(trace.size for trace in own.traces) / tokens
        del own
        print(f"\nMemory: {per_token:.1f} bytes for each of {tokens:,} cached tokens")

        pauses = []
        for _ in range(SNAPSHOTS):
            started = time.perf_counter()
            reader = start_reader(stack, _TAP_READER, json.dumps(engine.tap.describe()), "leave")
            pauses.append(longest_step(engine, lambda reader=reader: reader.poll() is None))
            seconds = time.perf_counter() - started
            size = int(reader.stdout.readline())
        deadline = time.perf_counter() + seconds
        quiet = longest_step(engine, lambda: time.perf_counter() < deadline)
        print(f"Snapshot: {size / 1e6:.1f} MB in {seconds:.2f} s, with the start of its reader")
        print(
            "The scheduler's longest stop during each: "
            + ", ".join(f"{1000 * each:.1f} ms" for each in pauses)
        )
        print(f"The same with no snapshot: {1000 * quiet:.1f} ms")
    return per_token <= MOST_BYTES_PER_TOKEN and max(pauses) <= LONGEST_PAUSE


def longest_step(engine: TimedEngine, goes_on: Callable[[], bool]) -> float:
    """With no requests a step takes microseconds, so any more is time for which the scheduler was stopped.

    The time for which its thread or the tap's waited for a CPU is left out, as other programs cause that.
    """
    tasks = [
        Path(f"/proc/self/task/{thread.native_id}")
        for thread in (threading.current_thread(), *engine.threads)
    ]

    def clock() -> float:
        while True:
            started = time.perf_counter()
            waited = sum(int((task / "schedstat").read_text().split()[1]) for task in tasks)
            if time.perf_counter() - started < 0.001:  # or the two readings are not of the same moment
                return started - waited / 1e9

    longest = 0.0
    last = clock()
    while goes_on():
        engine.step()
        time.sleep(0.0001)
        now = clock()
        longest = max(longest, now - last)
        last = now
    return longest


if __name__ == "__main__":
    print(
        f"vLLM {vllm.__version__}, {BLOCKS:,} blocks of {BLOCK_SIZE}, {LAYOUT.most_running} requests at once"
    )
    is_met = measure_memory_and_pause() & measure_time()
    gc.unfreeze()
    sys.exit(None if is_met else "A figure is over its limit.")
