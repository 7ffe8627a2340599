"""kvbus against itself at a tenth of the size, in one process: ledger, stream and index."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import load
from benchmarks.peer.in_process import MODEL, microseconds
from benchmarks.peer.report import Report
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.plugin import Need, Scope, Tokens
from kvbus.plugin.registry import installed
from kvbus.tools.pipeline import Pipeline

SYSTEM = list(range(2048))  # the prompt that every worker shares
CHAIN = 512  # blocks in each store below it


def measure(report: Report) -> None:
    for workers, blocks in ((8, 4_194_304), (8, 41_943_040), (100, 419_430), (1000, 4_194_304)):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            report.note(fresh.submit(_grow, workers, blocks).result())


def _grow(workers: int, blocks: int) -> str:
    pipeline, engine, body = (
        Pipeline(),
        installed().engine("vllm"),
        np.random.default_rng(0).integers(9, 99_999, 8191),
    )
    profile, shared = (
        Profile("", engine, engine.options(), MODEL),
        list(range(1, len(SYSTEM) // load.BLOCK + 1)),
    )
    rest = msgspec.msgpack.encode([0, *body.tolist()])[4:]
    cpu, memory, fleet = time.process_time(), _resident(), []
    for number in range(workers):
        fleet.append(worker := pipeline.publisher.add(profile, RankIdentity(str(number))))
        worker.state = "live"
        worker.ledger.group(0, load.BLOCK, Need.every_block())
        for hashes, parent in ((shared, None), ([2**40], None)):
            tokens = (
                SYSTEM if hashes is shared else [10**6 + number] * load.BLOCK
            )  # and one prompt of its own
            worker.ledger.name(hashes, Tokens(tokens), load.BLOCK, parent=parent, scope=Scope())
            worker.ledger.hold(hashes)
    for chain in range(blocks // CHAIN):
        worker, hashes = fleet[chain % workers], list(range((chain + 1) * CHAIN, (chain + 2) * CHAIN))
        tokens = Tokens.from_msgpack(b"\xdc\x20\x00\xce" + chain.to_bytes(4) + rest)
        worker.ledger.name(hashes, tokens, load.BLOCK, parent=shared[-1], scope=Scope())
        worker.ledger.hold(hashes)
        pipeline.publisher.changed(worker)
        pipeline.settle(heartbeats=False)
    held = sum(worker.ledger.native.held for worker in fleet)
    cost, size = (time.process_time() - cpu) / held * 1e9, (_resident() - memory) / held

    times = []
    for tokens, returned in (([*SYSTEM, 7, *body], workers), ([10**6] * 32, 1)):
        prompt = np.array(tokens, np.uint32)
        assert len(pipeline.view.match(prompt, MODEL)) == returned
        times.append(min(microseconds(lambda p: pipeline.view.match(p, MODEL), [prompt]) for _ in range(5)))
    return (
        f"{workers:,} workers, {held / 1e6:.1f}M blocks: {cost:.0f} ns and {size:.0f} bytes a block; "
        f"`match` {times[0]:.1f} µs returning all, {times[1]:.1f} µs returning one."
    )


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
