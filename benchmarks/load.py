"""A fleet's cache events: requests dealt in turn to workers that evict their least recently used leaves."""

import gzip
import itertools
import json
import random
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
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

    @property
    def parent_hash(self) -> int | None:
        return None if self.parent is None else hashes_of([self.parent])[-1]

    @property
    def removed_hashes(self) -> list[int]:
        return hashes_of(self.removed[::-1])[::-1]  # leaves first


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
    return np.concatenate([np.random.default_rng(c).integers(128_000, size=CHUNK) for c in chunks]).tolist()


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
            held, hit = self.caches[worker], self.cached(worker, chunks)
            for chunk in reversed(chunks):  # so that a parent is younger than its children
                held[chunk] = None
                held.move_to_end(chunk)
            for start in range(hit, len(chunks), _CHUNKS_IN_A_FRAME):
                stored = chunks[start : start + _CHUNKS_IN_A_FRAME]
                excess = min(len(held) - self._capacity, len(stored))
                removed = [held.popitem(last=False)[0] for _ in range(excess)]
                yield Frame(worker, chunks[start - 1] if start else None, stored, removed)


def store_event(hashes: list[int], parent: int | None, tokens: list[int]) -> dict[str, object]:
    head = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return head | {
        "block_size": len(tokens) // len(hashes),
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }


def batch(*events: object) -> bytes:
    return msgspec.msgpack.encode([0.0, events, 0])


def vllm_payload(frame: Frame) -> bytes:
    store = store_event(hashes_of(frame.stored), frame.parent_hash, tokens_of(frame.stored))
    removal = {"type": "BlockRemoved", "block_hashes": frame.removed_hashes, "medium": "GPU"}
    return batch(removal, store) if frame.removed else batch(store)


@dataclass(frozen=True)
class Load:
    """What a fleet sent, and what it holds at the end."""

    requests: list[list[int]]
    fleet: Fleet
    frames: list[Frame]
    payloads: list[bytes]

    @property
    def stored(self) -> int:
        return sum(len(frame.stored) for frame in self.frames) * CHUNK // BLOCK

    def prompts(self, length: int, most: int) -> list[tuple[list[int], dict[int, int]]]:
        """The last prompts of this length that a worker still holds, each with every worker's cached tokens.

        No prompt may be as long as 128k tokens; the longest are then filled up with tokens that no one has.
        """
        count, workers = length // CHUNK, range(len(self.fleet.caches))
        held = [
            c[:count] for n, c in enumerate(self.requests) if self.fleet.cached(n % len(workers), c) == len(c)
        ]
        chosen = sorted(held, key=len)[-most:]
        return [
            (
                tokens_of(chunks + [2**40] * (count - len(chunks))),
                {n: cached * CHUNK for n in workers if (cached := self.fleet.cached(n, chunks))},
            )
            for chunks in chosen
        ]


@cache
def build(trace: Path | None, workers: int) -> Load:
    prompts, fleet = requests(trace), Fleet(workers)
    frames = list(fleet.serve(prompts))
    # Encoding 120 million tokens takes longer than any measurement, so it is kept between runs.
    kept = Path(f"build/bench/{zlib.crc32(repr(frames).encode()):08x}.msgpack")
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.with_suffix(".partial").write_bytes(
            msgspec.msgpack.encode([vllm_payload(frame) for frame in frames])
        )
        kept.with_suffix(".partial").replace(kept)
    return Load(prompts, fleet, frames, msgspec.msgpack.decode(kept.read_bytes()))
