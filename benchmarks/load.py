"""A fleet's cache events: requests dealt in turn to workers that evict their least recently used leaves."""

import gzip
import itertools
import json
import random
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

CHUNK = 512  # tokens for each id of a trace
BLOCK = 16
FLEET_BLOCKS = 4_194_304
_CHUNKS_IN_A_FRAME = 16


@dataclass(frozen=True)
class Frame:
    """One store and its evictions, by chunk id."""

    worker: int
    parent: int | None
    stored: list[int]
    removed: list[int]


def requests(trace: Path | None) -> list[list[int]]:
    """Each prompt's whole chunks. An id stands for a chunk together with all before it."""
    if trace:
        with (gzip.open if trace.suffix == ".gz" else open)(trace, "rt", encoding="utf-8-sig") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        return [row["hash_ids"][: row["input_length"] // CHUNK] for row in rows]
    rng, ids, made = random.Random(1), itertools.count(1), [[0]]
    for _ in range(12_000):
        history = rng.choice(made[-300:]) if rng.random() < 0.4 else [0]
        made.append((history + list(itertools.islice(ids, 1 + int(rng.expovariate(1 / 14)))))[:256])
    return made


def tokens_of(chunks: list[int]) -> list[int]:
    return [
        t for chunk in chunks for t in np.random.default_rng(chunk).integers(128_000, size=CHUNK).tolist()
    ]


def hashes_of(chunks: list[int]) -> list[int]:
    blocks = CHUNK // BLOCK
    return [(chunk * blocks + n + 1) * 0x9E3779B97F4A7C15 % 2**63 for chunk in chunks for n in range(blocks)]


class Fleet:
    def __init__(self, workers: int) -> None:
        self.caches: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(workers)]
        self._capacity = FLEET_BLOCKS * BLOCK // CHUNK // workers

    @property
    def blocks(self) -> int:
        return sum(map(len, self.caches)) * CHUNK // BLOCK

    def cached(self, worker: int, chunks: list[int]) -> int:
        """How many leading chunks the worker holds."""
        return len(list(itertools.takewhile(self.caches[worker].__contains__, chunks)))

    def serve(self, prompts: list[list[int]]) -> Iterator[Frame]:
        for number, chunks in enumerate(prompts):
            worker = number % len(self.caches)
            cache, hit = self.caches[worker], self.cached(worker, chunks)
            for chunk in reversed(chunks):  # so that a parent is younger than its children
                cache[chunk] = None
                cache.move_to_end(chunk)
            for start in range(hit, len(chunks), _CHUNKS_IN_A_FRAME):
                stored = chunks[start : start + _CHUNKS_IN_A_FRAME]
                excess = min(len(cache) - self._capacity, len(stored))
                removed = [cache.popitem(last=False)[0] for _ in range(excess)]
                yield Frame(worker, chunks[start - 1] if start else None, stored, removed)


def vllm_payload(frame: Frame) -> bytes:
    store = {
        "type": "BlockStored",
        "block_hashes": hashes_of(frame.stored),
        "parent_block_hash": None if frame.parent is None else hashes_of([frame.parent])[-1],
        "token_ids": tokens_of(frame.stored),
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }
    removal = {"type": "BlockRemoved", "block_hashes": hashes_of(frame.removed), "medium": "GPU"}
    return msgspec.msgpack.encode([0.0, [removal, store] if frame.removed else [store], 0])
