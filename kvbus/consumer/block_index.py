"""What a consumer needs from the structure that holds its entries.

There are two such structures: `_native.Index` in host memory, and `cuda.index.DeviceIndex` on a GPU.
kvbus/native/_native.pyi explains the methods that they share.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from kvbus.native import _native

# Makes a worker's value in a survey from the tokens that it can resume from each of the four tiers.
Make: TypeAlias = Callable[[int, int, int, int], object]
_Marks: TypeAlias = Sequence[tuple[int, int]]


class GpuIndex(Protocol):
    """An index in GPU memory. It is declared here so that only `connect` has to import the CUDA code."""

    table_budget: int  # the bytes that all workers' tables may take together
    entry_bytes: int  # the bytes that one entry takes in a newly sized table

    def open(self, name: str, expected: int, /) -> int: ...
    def close(self, worker: int, /) -> None: ...
    def show(
        self, worker: int, block_size: int, lookahead: int, reserve: int, whole_prompts: bool = False, /
    ) -> None: ...
    def hide(self, worker: int, /) -> None: ...
    def apply(self, worker: int, hashes: bytes, marks: bytes, /) -> None: ...
    def count(self, worker: int, /) -> int: ...
    def digest(self, worker: int, /) -> int: ...
    def match(self, tokens: Any, state: int, marks: _Marks, tier: int, /) -> dict[str, int]: ...
    def survey(
        self, tokens: Any, state: int, marks: _Marks, reserve: bool, /, make: Make | None = None
    ) -> dict[str, Any]: ...
    def survey_hashes(
        self, hashes: Any, step: int, length: int, reserve: bool, /, make: Make | None = None
    ) -> dict[str, Any]: ...
    def match_batch(self, batch: Any, workers: Sequence[str], /) -> Any: ...
    def bytes(self, worker: int, /) -> int: ...


BlockIndex: TypeAlias = _native.Index | GpuIndex
