"""A fleet's cache events: requests dealt in turn to workers that evict their least recently used leaves."""

import gzip
import itertools
import json
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.events import VLLM, Layout, batch
from kvbus.sim.cache import PrefixCache

CHUNK = 512  # tokens for each id of a trace
BLOCK = VLLM.block_size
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
    return np.concatenate([np.random.default_rng(c).integers(128_000, size=CHUNK) for c in chunks]).tolist()


class Fleet:
    """A simulated engine's cache for each worker. To save time, a whole chunk is one block of it."""

    def __init__(self, workers: int, block_size: int = BLOCK) -> None:
        self.caches = [PrefixCache(FLEET_BLOCKS * block_size // CHUNK // workers) for _ in range(workers)]

    def cached(self, worker: int, chunks: list[int]) -> int:
        """How many leading chunks the worker holds."""
        return self.caches[worker].held(tuple(chunks), len(chunks))

    def serve(self, prompts: list[list[int]]) -> Iterator[Frame]:
        for number, chunks in enumerate(prompts):
            worker = number % len(self.caches)
            held = self.caches[worker]
            keys = tuple(chunks)
            hit = self.cached(worker, chunks)
            held.take(keys, 0, hit, private=0)
            for start in range(hit, len(keys), _CHUNKS_IN_A_FRAME):
                stop = min(start + _CHUNKS_IN_A_FRAME, len(keys))
                _, removed = held.take(keys, start, stop, private=0)
                yield Frame(worker, chunks[start - 1] if start else None, chunks[start:stop], removed)
            held.release(keys, len(keys), private=0, whole=0)


@dataclass(frozen=True)
class Load:
    """What a fleet sent, and what it holds at the end."""

    layout: Layout
    requests: list[list[int]]
    fleet: Fleet
    frames: list[Frame]

    @property
    def blocks_in_chunk(self) -> int:
        return CHUNK // self.layout.block_size

    @property
    def stored(self) -> int:
        return sum(len(frame.stored) for frame in self.frames) * self.blocks_in_chunk

    @property
    def held(self) -> int:
        return sum(1 for cache in self.fleet.caches for _ in cache) * self.blocks_in_chunk

    @cached_property
    def payloads(self) -> list[bytes]:
        """One for each frame. Encoding 120 million tokens takes longer than any measurement, so they are kept."""
        made_from = repr(self.frames).encode() + self._payload(self.frames[-1])
        kept = Path(f"build/bench/{zlib.crc32(made_from):08x}.msgpack")
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            partial = kept.with_suffix(".partial")
            partial.write_bytes(msgspec.msgpack.encode([*map(self._payload, self.frames)]))
            partial.replace(kept)
        return msgspec.msgpack.decode(kept.read_bytes())

    def hashes_of(self, chunks: list[int]) -> list[int]:
        """The engine's own hashes of these chunks' blocks."""
        hashes = []
        for chunk in chunks:
            own = np.random.default_rng((chunk, 1)).bit_generator.random_raw(self.blocks_in_chunk).tolist()
            if chunk in self._first_chunks:
                own[0] = self.layout.first_hash(tokens_of([chunk])) or own[0]
            hashes += own
        return hashes

    def parent_hash(self, frame: Frame) -> int | None:
        return None if frame.parent is None else self.hashes_of([frame.parent])[-1]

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

    @cached_property
    def _first_chunks(self) -> set[int]:
        return {chunks[0] for chunks in self.requests if chunks}

    def _payload(self, frame: Frame) -> bytes:
        events = [event for chunk in frame.removed for event in self.layout.removals(self.hashes_of([chunk]))]
        stored = self.hashes_of(frame.stored), self.parent_hash(frame), tokens_of(frame.stored)
        return batch(events + self.layout.stores(*stored))


@cache
def build(trace: Path | None, workers: int, layout: Layout = VLLM) -> Load:
    """Every layout gets about as many blocks, so one with smaller blocks gets only the first of the requests."""
    prompts, fleet = requests(trace), Fleet(workers, layout.block_size)
    prompts = prompts[: len(prompts) * layout.block_size // BLOCK]
    return Load(layout, prompts, fleet, list(fleet.serve(prompts)))
