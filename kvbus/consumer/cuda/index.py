"""The interface of `_native.Index`, with its tables in GPU memory."""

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
from kvbus.consumer.batch import TOKEN_TYPES, PromptBatch, Uint64Array, on_gpu
from kvbus.consumer.block_index import Make
from kvbus.consumer.cuda.device import Device
from kvbus.consumer.cuda.memory import DeviceHeap
from kvbus.consumer.cuda.queries import KEEP_RESERVE, SURVEY, SURVEY_CELLS, QueryLauncher
from kvbus.consumer.cuda.tables import ENTRY_BYTES, DeviceTable, DeviceTables
from kvbus.native import _native

_Marks: TypeAlias = Sequence[tuple[int, int]]
_HIDDEN = (0, 0, 0, False)
_NO_COLUMN = (0, 0, *_HIDDEN)


@dataclass
class _IndexedWorker:
    name: str
    table: DeviceTable
    shape: tuple[int, int, int, bool] = _HIDDEN  # the arguments of `show`


class DeviceIndex:
    """A `GpuIndex`. Calls hold a lock and queue work on one stream, so a query sees only whole updates."""

    entry_bytes = ENTRY_BYTES

    def __init__(self, canonical: CanonicalHash, device: Device, max_memory: int) -> None:
        self.table_budget = max_memory // 2  # the other half is for resizing a table, and for batches
        self._device, self._heap = device, DeviceHeap(device, max_memory)
        self._tables, self._queries = DeviceTables(self._heap), QueryLauncher(self._heap, *canonical.keys)
        self._workers: dict[int, _IndexedWorker] = {}
        self._numbers = itertools.count()
        self._lock, self._queue_lock = threading.Lock(), threading.Lock()

    def open(self, name: str, expected: int) -> int:
        with self._exclusive():
            number = next(self._numbers)
            self._workers[number] = _IndexedWorker(name, DeviceTable(expected))
            return number

    def close(self, worker: int) -> None:
        with self._exclusive():
            if gone := self._workers.pop(worker, None):
                self._tables.empty(gone.table)
            self._heap.trim(idle=not self._workers)
            self._device.wait()  # only then does the driver take freed memory back

    def show(
        self, worker: int, block_size: int, lookahead: int, reserve: int, whole_prompts: bool = False
    ) -> None:
        with self._exclusive():
            self._workers[worker].shape = block_size, lookahead, reserve, whole_prompts

    def hide(self, worker: int) -> None:
        self.show(worker, *_HIDDEN)

    def apply(self, worker: int, hashes: Any, marks: Any) -> None:
        packed, marked = memoryview(hashes).cast("B"), memoryview(marks).cast("B")
        if len(packed) != 8 * len(marked):
            raise ValueError("there is not one mark for each hash")
        with self._exclusive():
            self._tables.change(self._workers[worker].table, packed, marked)

    def count(self, worker: int) -> int:
        with self._exclusive():
            return self._tables.totals(self._workers[worker].table)[0]

    def digest(self, worker: int) -> int:
        with self._exclusive():
            return self._tables.totals(self._workers[worker].table)[1]

    def bytes(self, worker: int) -> int:
        """Return the size of the worker's table, or more than the limit if memory ran out, to get it shed."""
        table = self._workers[worker].table
        if table.out_of_memory:
            return self._heap.limit + 1
        return allocation.size if (allocation := table.allocation) else 0

    def match(self, tokens: Any, state: int, marks: _Marks, tier: int) -> dict[str, int]:
        return {name: hit[tier] for name, hit in self.survey(tokens, state, marks, True).items() if hit[tier]}

    def survey(
        self, tokens: Any, state: int, marks: _Marks, reserve: bool, make: Make | None = None
    ) -> dict[str, Any]:
        flat, offsets = _flatten([tokens])
        states = np.array([[state]], np.uint64)
        media = np.array([(0, *mark) for mark in sorted(marks)], np.uint64).reshape(-1, 3)
        with self._query():
            workers = list(self._workers.values())
            out = np.empty((1, len(workers), SURVEY_CELLS), np.int32)
            flags = SURVEY | KEEP_RESERVE * reserve
            self._queries.match(flat, offsets, states, media, _columns(workers), flags, out)
        return _by_name(workers, out[0], make)

    def survey_hashes(
        self, hashes: Any, step: int, length: int, reserve: bool, make: Make | None = None
    ) -> dict[str, Any]:
        given = np.frombuffer(hashes, np.uint64)
        if not step or len(given) != length // step:
            raise ValueError("there is not one hash for each whole block of the prompt's length")
        with self._query():
            workers = list(self._workers.values())
            out = self._queries.match_hashes(
                given, step, length, _columns(workers, step), SURVEY | KEEP_RESERVE * reserve
            )
        return _by_name(workers, out.view(np.uint32), make)

    def match_batch(self, batch: PromptBatch, names: Sequence[str]) -> Any:
        """Return a matrix of prompts by workers, on the GPU if the tokens are, and otherwise on the host."""
        tokens, offsets = _flatten(batch.tokens) if batch.offsets is None else (batch.tokens, batch.offsets)
        out: Any
        if on_gpu(tokens):
            # These wait for the caller's GPU work, so they run outside the lock and do not delay updates.
            with self._device.current():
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
    def _exclusive(self) -> Iterator[None]:
        # Python's locks are not fair. Without this queue, a tight loop of queries could starve the writer.
        with self._queue_lock:
            self._lock.acquire()
        try:
            with self._device.current():
                yield
        finally:
            self._lock.release()

    @contextmanager
    def _query(self) -> Iterator[None]:
        with self._exclusive():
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


def _flatten(prompts: Sequence[Any]) -> tuple[Any, Uint64Array]:
    tokens, offsets = _native.flatten(prompts)
    return np.frombuffer(tokens, np.uint32), np.frombuffer(offsets, np.uint64)


def _columns(workers: Sequence[_IndexedWorker | None], step: int = 1) -> Uint64Array:
    """Describe these workers for the kernels. Each is matched only at block ends that `step` divides."""
    rows = []
    for worker in workers:
        size, lookahead, *rest = worker.shape if worker else _HIDDEN
        if worker and worker.table.allocation and size and lookahead % step == 0:
            rows.append(
                (worker.table.allocation.ptr, worker.table.capacity, math.lcm(size, step), lookahead, *rest)
            )
        else:
            rows.append(_NO_COLUMN)
    return np.array(rows, np.uint64)


def _by_name(workers: Sequence[_IndexedWorker], hits: Any, make: Make | None) -> dict[str, Any]:
    found = {worker.name: tuple(hit) for worker, hit in zip(workers, hits.tolist(), strict=True) if hit[-1]}
    if not make:
        return found
    return {name: make(*tiers) for name, (*tiers, _) in found.items() if tiers[-1]}
