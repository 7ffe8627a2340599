"""Each index as a library, and the hash beside a plain read."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np

from benchmarks import load
from benchmarks.peer.report import Report
from kvbus.base.hashing import CanonicalHash
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.native import _native
from kvbus.plugin.registry import installed
from kvbus.tools.pipeline import Pipeline

MODEL = "m"
LENGTHS = {"1k": 1024, "12k": 12_288, "128k": 131_072}


def microseconds(ask: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """CPU for each input, on all threads, over at least 30 ms."""
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < 0.03:
        for each in inputs:
            ask(each)
        calls += len(inputs)
    return spent / calls * 1e6


def measure(report: Report) -> None:
    for workers in (8, 64):
        _match(report, load.build(report.trace, workers))
    _hash(report)


def _match(report: Report, work: load.Load) -> None:
    from dynamo._core import RadixTree, compute_block_hash_for_seq

    workers, tree, pipeline, engine = (
        len(work.fleet.caches),
        RadixTree(),
        Pipeline(),
        installed().engine("vllm"),
    )
    profile = Profile("", engine, engine.options(), MODEL)
    feeds, sent = (
        [Feed(pipeline.publisher, profile, RankIdentity(str(n))) for n in range(workers)],
        [0] * workers,
    )
    for frame, payload in zip(work.frames, work.payloads, strict=True):
        feeds[frame.worker].on_message(sent[frame.worker], payload, 0)
        pipeline.settle(heartbeats=False)
        sent[frame.worker] += 1
        # Dynamo's hash of a block does not depend on the blocks before it.
        hashes = (value for chunk in frame.stored for value in _dynamo_hashes(chunk))
        pairs = zip(work.hashes_of(frame.stored), hashes, strict=True)
        blocks = [{"block_hash": native, "tokens_hash": theirs} for native, theirs in pairs]
        removed = work.hashes_of(frame.removed[::-1])[::-1]  # leaves first
        removal = [{"removed": {"block_hashes": removed}}] if removed else []
        for data in (*removal, {"stored": {"parent_hash": work.parent_hash(frame), "blocks": blocks}}):
            tree.apply_event(frame.worker, msgspec.json.encode({"event_id": 0, "data": data}))

    def dynamo(tokens: list[int]) -> Any:
        return tree.find_matches(compute_block_hash_for_seq(tokens, load.BLOCK)).scores

    def kvbus(tokens: Any) -> dict[str, int]:
        return pipeline.view.match(tokens, model=MODEL)

    for name, length in LENGTHS.items():
        lists, truths = zip(*work.prompts(length, 8), strict=True)
        buffers = [np.array(tokens, np.uint32) for tokens in lists]
        for tokens, buffer, truth in zip(lists, buffers, truths, strict=True):
            assert dynamo(tokens) == {(n, 0): held // load.BLOCK for n, held in truth.items()}
            expected = {str(n): min(held, length - load.BLOCK) for n, held in truth.items()}
            assert kvbus(tokens) == kvbus(buffer) == expected
        for _ in range(3 * report.rounds):
            theirs = microseconds(dynamo, lists)  # a list is its best input
            ours = microseconds(kvbus, lists)
            report.add(f"match, list of {name}, {workers} workers", "CPU µs", theirs, ours)
            if length > 1024:
                ours = microseconds(kvbus, buffers)
                report.add(f"match, uint32 buffer of {name}, {workers} workers", "CPU µs", theirs, ours)


@cache
def _dynamo_hashes(chunk: int) -> list[int]:
    from dynamo._core import compute_block_hash_for_seq

    return compute_block_hash_for_seq(load.tokens_of([chunk]), load.BLOCK)


def _hash(report: Report) -> None:
    tokens = np.random.default_rng(0).integers(128_000, size=131_072, dtype=np.uint32)
    readers: dict[str, Callable[[Any], object]] = {"a plain read (NumPy's max)": np.ndarray.max}
    for path in _native.Hasher.paths():
        hasher = CanonicalHash(path=path).native
        readers[f"the {path} path"] = lambda buffer, hasher=hasher: hasher.block_hashes(
            buffer, len(buffer), 1, ()
        )
    rates = {
        name: len(tokens) / min(microseconds(read, [tokens]) for _ in range(5))
        for name, read in readers.items()
    }
    report.note(
        "Hash, in billions of tokens a second: " + "; ".join(f"{n} {r / 1e3:.1f}" for n, r in rates.items())
    )
