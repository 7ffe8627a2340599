"""`_native.Index`, with its tables on a device."""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import CanonicalHash
from kvbus.consumer.batch import TOKEN_TYPES, Batch, Words, on_gpu
from kvbus.consumer.cuda.device import Device
from kvbus.consumer.cuda.memory import Heap
from kvbus.consumer.cuda.queries import KEEP_RESERVE, SURVEY, SURVEY_CELLS, Queries
from kvbus.consumer.cuda.tables import ENTRY_BYTES, Table, Tables
from kvbus.native import _native

_Survey: TypeAlias = dict[str, tuple[int, int, int, int, int]]
_Marks: TypeAlias = Sequence[tuple[int, int]]
_HIDDEN = (0, 0, 0)
_NO_COLUMN = (0, 0, *_HIDDEN)


@dataclass
class _Worker:
    name: str
    table: Table
    shape: tuple[int, int, int] = _HIDDEN  # block size, lookahead and reserve


class DeviceIndex:
    """Calls take turns, and their work runs in order on one stream. So a query sees only whole updates."""

    entry_bytes = ENTRY_BYTES

    def __init__(self, canonical: CanonicalHash, device: Device, max_memory: int) -> None:
        self.room = max_memory // 2  # for tables; the rest is for resizing one, and for batches
        self._device, self._heap = device, Heap(device, max_memory)
        self._tables, self._queries = Tables(self._heap), Queries(self._heap, *canonical.keys)
        self._workers: dict[int, _Worker] = {}
        self._numbers = itertools.count()
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()

    def open(self, name: str, expected: int) -> int:
        with self._turn():
            number = next(self._numbers)
            self._workers[number] = _Worker(name, Table(expected))
            return number

    def close(self, worker: int) -> None:
        with self._turn():
            if gone := self._workers.pop(worker, None):
                self._tables.empty(gone.table)
            self._heap.trim(idle=not self._workers)
            self._device.wait()  # only then does the driver take freed memory back

    def show(self, worker: int, block_size: int, lookahead: int, reserve: int) -> None:
        with self._turn():
            self._workers[worker].shape = block_size, lookahead, reserve

    def hide(self, worker: int) -> None:
        self.show(worker, *_HIDDEN)

    def apply(self, worker: int, hashes: Any, marks: Any) -> None:
        packed, marked = memoryview(hashes).cast("B"), memoryview(marks).cast("B")
        if len(packed) != 8 * len(marked):
            raise ValueError("there is not one mark for each hash")
        with self._turn():
            self._tables.change(self._workers[worker].table, packed, marked)

    def count(self, worker: int) -> int:
        with self._turn():
            return self._tables.totals(self._workers[worker].table)[0]

    def digest(self, worker: int) -> int:
        with self._turn():
            return self._tables.totals(self._workers[worker].table)[1]

    def bytes(self, worker: int) -> int:
        """A worker for which memory ran out counts as more than there is room for, so that it is shed."""
        table = self._workers[worker].table
        if table.starved:
            return self._heap.limit + 1
        return block.size if (block := table.block) else 0

    def match(self, tokens: Any, state: int, marks: _Marks, tier: int) -> dict[str, int]:
        return {name: hit[tier] for name, hit in self.survey(tokens, state, marks, True).items() if hit[tier]}

    def survey(self, tokens: Any, state: int, marks: _Marks, reserve: bool) -> _Survey:
        flat, offsets = _flatten([tokens])
        states = np.array([[state]], np.uint64)
        media = np.array([(0, *mark) for mark in sorted(marks)], np.uint64).reshape(-1, 3)
        with self._query():
            workers = list(self._workers.values())
            out = np.empty((1, len(workers), SURVEY_CELLS), np.int32)
            how = SURVEY | KEEP_RESERVE * reserve
            self._queries.match(flat, offsets, states, media, _columns(workers), how, out)
        return _by_name(workers, out[0])

    def survey_hashes(self, hashes: Any, step: int, length: int, reserve: bool) -> _Survey:
        given = np.frombuffer(hashes, np.uint64)
        if not step or len(given) != length // step:
            raise ValueError("there is not one hash for each whole block of the prompt's length")
        with self._query():
            workers = list(self._workers.values())
            out = self._queries.match_hashes(
                given, step, length, _columns(workers, step), SURVEY | KEEP_RESERVE * reserve
            )
        return _by_name(workers, out.view(np.uint32))

    def match_batch(self, batch: Batch, names: Sequence[str]) -> Any:
        """The answers are where the tokens are."""
        tokens, offsets = _flatten(batch.tokens) if batch.offsets is None else (batch.tokens, batch.offsets)
        out: Any
        if on_gpu(tokens):
            with self._device.current():  # these wait for the caller's work, so they must not hold up updates
                tokens = self._device.borrow(tokens)
                out = self._device.answers(len(batch.states), len(names))
            if tokens.dtype not in TOKEN_TYPES:
                raise TypeError(f"tokens on a GPU must be integers of 32 or 64 bits, not {tokens.dtype}")
            answers = out.owner
        else:
            answers = out = np.empty((len(batch.states), len(names)), np.int32)
        with self._query():
            named = {worker.name: worker for worker in self._workers.values()}
            columns = _columns([named.get(name) for name in names])
            self._queries.match(tokens, offsets, batch.states, batch.media, columns, KEEP_RESERVE, out)
        return answers

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._next_in_line:  # or a tight loop of queries could keep the lock from the writer
            self._lock.acquire()
        try:
            with self._device.current():
                yield
        finally:
            self._lock.release()

    @contextmanager
    def _query(self) -> Iterator[None]:
        with self._turn():
            self._tables.flush()
            try:
                yield
            except MemoryError as error:
                raise KvbusError(
                    f"there is no room to hash this prompt, as {error}; free some, or raise max_memory"
                ) from None
            finally:
                self._heap.trim(idle=not self._workers)
                self._device.wait()


def _flatten(prompts: Sequence[Any]) -> tuple[Any, Words]:
    tokens, offsets = _native.flatten(prompts)
    return np.frombuffer(tokens, np.uint32), np.frombuffer(offsets, np.uint64)


def _columns(workers: Sequence[_Worker | None], step: int = 1) -> Words:
    """The kernels' view of these workers, at those of their blocks' ends that fall on a `step`."""
    rows = []
    for worker in workers:
        size, lookahead, reserve = worker.shape if worker else _HIDDEN
        if worker and worker.table.block and size and lookahead % step == 0:
            rows.append(
                (worker.table.block.ptr, worker.table.capacity, math.lcm(size, step), lookahead, reserve)
            )
        else:
            rows.append(_NO_COLUMN)
    return np.array(rows, np.uint64)


def _by_name(workers: Sequence[_Worker], hits: Any) -> _Survey:
    return {worker.name: tuple(hit) for worker, hit in zip(workers, hits.tolist(), strict=True) if hit[-1]}
