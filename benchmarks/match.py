"""`match` beside Dynamo, and the memory of a consumer: python -m benchmarks.match [TRACE]"""

import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from benchmarks import load
from kvbus.bridge.feed import Feed
from kvbus.bridge.publisher import Publisher
from kvbus.bridge.worker import Profile, Seat
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.hashing import canonical_hash
from kvbus.plugin.registry import installed

MODEL, WORKERS, PROMPT = "m", 8, 12_288


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def follow(stream: list[bytes]) -> View:
    follower = Follower(canonical_hash(), float, Random(0))
    peer: Any = object()  # never asked, as nothing is lost
    for payload in stream:
        follower.receive(peer, payload)
    return View(follower)


def consumer_bytes(stream: list[bytes]) -> int:
    before, _view = resident(), follow(stream)
    return resident() - before


def cpu_microseconds(ask: Callable[[list[int]], object], prompts: list[list[int]]) -> float:
    start = time.process_time()
    for prompt in prompts:
        ask(prompt)
    return (time.process_time() - start) / len(prompts) * 1e6


def main() -> None:
    sys.path.append("build/dynamo")
    from dynamo._core import RadixTree, compute_block_hash_for_seq

    requests = load.requests(Path(sys.argv[1]) if sys.argv[1:] else None)
    fleet, tree, stream = load.Fleet(WORKERS), RadixTree(), []
    publisher = Publisher(
        canonical_hash(), first_epoch=1, heartbeat=1, clock=float, send=lambda _, p: stream.append(p)
    )
    engine = installed().engine("vllm")
    feeds = [
        Feed(publisher, Profile(str(n), engine, engine.options(), MODEL), Seat(str(n)))
        for n in range(WORKERS)
    ]
    sent = [0] * WORKERS
    for frame in fleet.serve(requests):
        feeds[frame.worker].message(sent[frame.worker], load.vllm_payload(frame), 0)
        publisher.flush(1 << 20)
        sent[frame.worker] += 1
        theirs = compute_block_hash_for_seq(load.tokens_of(frame.stored), load.BLOCK)
        blocks = [
            {"block_hash": b, "tokens_hash": t}
            for b, t in zip(load.hashes_of(frame.stored), theirs, strict=True)
        ]
        parent = None if frame.parent is None else load.hashes_of([frame.parent])[-1]
        events = [{"removed": {"block_hashes": load.hashes_of(frame.removed)[::-1]}}] if frame.removed else []
        for data in (*events, {"stored": {"parent_hash": parent, "blocks": blocks}}):
            tree.apply_event(frame.worker, json.dumps({"event_id": 0, "data": data}).encode())
    view = follow(stream)

    def dynamo(prompt: list[int]) -> Any:
        return tree.find_matches(compute_block_hash_for_seq(prompt, load.BLOCK)).scores

    def ours(prompt: list[int]) -> dict[str, int]:
        return view.match(prompt, model=MODEL)

    chosen = [chunks[: PROMPT // load.CHUNK] for chunks in requests if len(chunks) >= PROMPT // load.CHUNK][
        -200:
    ]
    prompts = [load.tokens_of(chunks) for chunks in chosen]
    for chunks, prompt in zip(chosen, prompts, strict=True):
        held = {n: cached * load.CHUNK for n in range(WORKERS) if (cached := fleet.cached(n, chunks))}
        assert ours(prompt) == {str(n): min(tokens, PROMPT - load.BLOCK) for n, tokens in held.items()}
        assert dynamo(prompt) == {(n, 0): tokens // load.BLOCK for n, tokens in held.items()}

    rounds = [(cpu_microseconds(dynamo, prompts), cpu_microseconds(ours, prompts)) for _ in range(15)]
    ratios = [theirs / mine for theirs, mine in rounds]
    theirs, mine = map(statistics.median, zip(*rounds, strict=True))
    print(f"{fleet.blocks:,} blocks on {WORKERS} workers; both answer {len(prompts)} prompts rightly")
    print(f"match, list of {PROMPT:,}: Dynamo {theirs:.0f} us, kvbus {mine:.1f} us", end="; ")
    print(f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})")
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        print(
            f"consumer: {fresh.apply(consumer_bytes, (stream,)) / fleet.blocks:.1f} bytes for each held block"
        )


if __name__ == "__main__":
    main()
