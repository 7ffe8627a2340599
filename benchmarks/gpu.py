"""`match_batch` and updates on a GPU, against the CPU index in the same run. See docs/guides/library.md."""

import argparse
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import kvbus
from benchmarks.load import BLOCK, CHUNK, Fleet, requests, tokens_of
from kvbus.base.hashing import canonical_hash
from kvbus.base.terms import LIVE
from kvbus.consumer.cuda.gpu import open_gpu
from kvbus.consumer.cuda.index import DeviceIndex
from kvbus.consumer.follower import MAX_MEMORY, Follower
from kvbus.consumer.view import View
from kvbus.native import _native
from kvbus.stream import codec
from kvbus.stream.messages import Description, Update

MODEL, WORKERS = "m", 64
SIZES = (1, 4, 16, 64, 256, 1024, 4096, 16_384)
_GPU, _FIRST = 1, 8

Change = tuple[int, bytes, bytes]  # a worker, hashes and marks


@cache
def chunk_tokens(chunk: int) -> np.ndarray:
    return np.array(tokens_of([chunk]), np.uint32)


def flat_tokens(prompts: list[list[int]]) -> np.ndarray:
    return np.concatenate([chunk_tokens(chunk) for chunks in prompts for chunk in chunks])


def fleet_changes(prompts: list[list[int]]) -> tuple[list[Change], list[Change]]:
    """The fleet's updates as they happen, and a snapshot of each worker at the end."""
    hashes: dict[int, bytes] = {}
    for chunks in prompts:
        rows = np.array(kvbus.block_hashes(flat_tokens([chunks]), BLOCK, MODEL), np.uint64)
        hashes.update(zip(chunks, map(bytes, rows.reshape(len(chunks), -1)), strict=True))
    roots, blocks = {chunks[0] for chunks in prompts}, CHUNK // BLOCK

    def change(worker: int, stored: list[int], removed: list[int]) -> Change:
        marks = [bytes([_GPU + _FIRST * (chunk in roots)] + [_GPU] * (blocks - 1)) for chunk in stored]
        packed = b"".join(hashes[chunk] for chunk in removed + stored)
        return worker, packed, bytes(blocks * len(removed)) + b"".join(marks)

    fleet = Fleet(WORKERS)
    updates = [change(frame.worker, frame.stored, frame.removed) for frame in fleet.serve(prompts)]
    return updates, [change(worker, list(held), []) for worker, held in enumerate(fleet.caches)]


def apply_rate(index: Any, changes: list[Change]) -> tuple[float, list[int]]:
    """Millions of entries a second, up to the digests that prove them applied."""
    slots = [index.open(str(worker), 0) for worker in range(WORKERS)]
    start = time.perf_counter()
    for worker, hashes, marks in changes:
        index.apply(slots[worker], hashes, marks)
    digests = [index.digest(slot) for slot in slots]
    elapsed = time.perf_counter() - start
    for slot in slots:
        index.close(slot)
    return sum(len(marks) for *_, marks in changes) / elapsed / 1e6, digests


def view_of(snapshots: list[Change], on_device: DeviceIndex | None) -> View:
    canonical = canonical_hash()
    follower, peer = Follower(canonical, float, Random(0), on_device=on_device), object()
    description = Description(
        engine="any",
        model=MODEL,
        fingerprint=canonical.fingerprint,
        state=LIVE,
        accuracy="exact",
        block_size=BLOCK,
    )
    for worker, hashes, marks in snapshots:
        follower.receive(peer, codec.encode_one(Update(str(worker), 1, 1, hashes, marks, description)))
    return View(follower)


def median_seconds(work: Callable[[], object]) -> float:
    """After one run to warm up: of at least 3 runs, and of as many as fit in 0.3 s."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare_updates(on_device: DeviceIndex, kinds: dict[str, list[Change]]) -> float:
    rates = []
    for name, changes in kinds.items():
        apply_rate(on_device, changes[:WORKERS])  # to warm up
        cpu, expected = apply_rate(_native.Index(canonical_hash().native), changes)
        gpu, digests = apply_rate(on_device, changes)
        if digests != expected:
            sys.exit(f"after the {name}, the GPU's digests differ from the CPU's")
        print(f"{name}: CPU {cpu:.1f}M entries/s, GPU {gpu:.1f}M entries/s")
        rates.append(gpu)
    return min(rates)


def compare_batch(cupy: Any, cpu: View, gpu: View, prompts: list[list[int]]) -> dict[str, float]:
    """Seconds for each way to match these prompts, and to copy their tokens to the GPU."""
    tokens = flat_tokens(prompts)
    offsets = np.cumsum([0, *map(len, prompts)]) * CHUNK
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(tokens.nbytes), np.uint32, len(tokens))
    pinned[:] = tokens
    resident, device = cupy.asarray(tokens), open_gpu("cuda")
    ways = {
        name: partial(view.match_batch, given, MODEL, offsets=offsets)
        for name, view, given in [("CPU", cpu, tokens), ("on device", gpu, resident), ("pinned", gpu, pinned)]
    }
    expected = ways["CPU"]().tokens
    if not (
        (ways["on device"]().tokens.get() == expected).all() and (ways["pinned"]().tokens == expected).all()
    ):
        sys.exit(f"for {len(prompts)} prompts, the GPU's answers differ from the CPU's")
    seconds = {name: median_seconds(way) for name, way in ways.items()}
    return seconds | {
        "copy": median_seconds(lambda: (device.upload(resident.data.ptr, pinned), device.wait()))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="a Mooncake trace; without one, synthetic chats")
    parser.add_argument("--stand-in", action="store_true", help="rehearse on the CPU, at a small size")
    parser.add_argument("--check", action="store_true", help="only check that a GPU can be used")
    arguments = parser.parse_args()
    if arguments.check:
        open_gpu("cuda")
        return
    prompts, sizes = [chunks for chunks in requests(arguments.trace) if chunks], SIZES
    if arguments.stand_in:
        sys.path.append("tests")
        sys.modules["cupy"] = importlib.import_module("support.cupy_stand_in").StandIn()
        prompts, sizes = prompts[:256], SIZES[:4]
    on_device = DeviceIndex(canonical_hash(), open_gpu("cuda"), MAX_MEMORY)
    cupy = sys.modules["cupy"]
    card = "a stand-in, so these figures say nothing of a GPU"
    if not arguments.stand_in:
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()

    updates, snapshots = fleet_changes(prompts)
    print(
        f"GPU: {card}. CPU: {len(os.sched_getaffinity(0))} cores. Prompts: {arguments.trace or 'synthetic'}."
    )
    print(f"{sum(len(marks) for *_, marks in snapshots):,} blocks on {WORKERS} workers")
    rate = compare_updates(on_device, {"updates": updates, "snapshots": snapshots})

    cpu, gpu, results = view_of(snapshots, None), view_of(snapshots, on_device), {}
    print(f"{'prompts':>8}", *(f"{name + ', ms':>14}" for name in ("CPU", "on device", "pinned", "copy")))
    for size in sizes:
        results[size] = compare_batch(cupy, cpu, gpu, Random(size).choices(prompts, k=size))
        print(f"{size:8}", *(f"{seconds * 1e3:14.3f}" for seconds in results[size].values()), flush=True)

    largest = results[sizes[-1]]
    print(f"tokens on the device: {largest['CPU'] / largest['on device']:.1f} times the CPU")
    print(f"pinned tokens: {largest['copy'] / largest['pinned']:.0%} of the copy bandwidth")
    print(f"updates: {rate:.0f}M entries/s")
    for way in ("on device", "pinned"):
        lost = max((size for size in sizes if results[size]["CPU"] < results[size][way]), default=0)
        above = next((f"below {size} prompts" for size in sizes if size > lost), "at the largest size")
        print(f"{way}: the CPU wins {above if lost else 'at no size'}")


if __name__ == "__main__":
    try:
        main()
    except (kvbus.KvbusError, OSError) as error:
        sys.exit(str(error))
