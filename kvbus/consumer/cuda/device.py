"""What the index needs from a GPU, and the program that it runs there."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

KERNELS = ("apply_changes", "move_entries", "sum_runs", "scan_level", "match_prompts", "match_hashes")
# CuPy adds --device-as-default-execution-space, which makes device functions of the host's headers.
OPTIONS = ("--device-int128", "--std=c++17")

_FILES = ("native/hash/field.hpp", "native/entry.hpp", "consumer/cuda/tables.cu", "consumer/cuda/queries.cu")
_CSTDINT = """namespace kvbus {
using uint8_t = unsigned char;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
}
"""


def source() -> str:
    """Return the kernels' source as one text with no includes.

    NVRTC has no standard library, and CuPy's compile cache would not notice a change in an included file.
    """
    package = Path(__file__).parents[2]
    text = "".join(f'#line 1 "{name}"\n{(package / name).read_text()}' for name in _FILES)
    return _CSTDINT + re.sub(r"#pragma once|#include <cstdint>", "", text)


class Memory(Protocol):
    """GPU memory. It is freed, in the CUDA stream's order, when the last reference to it goes."""

    @property
    def ptr(self) -> int: ...


class DeviceArray(NamedTuple):
    """An array in GPU memory. `owner` is the Python object that keeps the memory alive."""

    owner: Any
    ptr: int
    dtype: np.dtype[Any]


class Device(Protocol):
    """One CUDA stream of one GPU. Call its methods inside `current()`; their work runs in call order."""

    def current(self) -> AbstractContextManager[object]: ...

    def allocate(self, size: int) -> Memory:
        """Allocate `size` bytes, or raise MemoryError."""

    def zero(self, ptr: int, size: int) -> None: ...

    def upload(self, ptr: int, array: NDArray[Any]) -> None:
        """Copy to the GPU. A pinned array must stay unchanged until the next `wait`; others need not."""

    def download(self, array: NDArray[Any], ptr: int) -> None:
        """Copy from the GPU into `array`, and wait until the copy is done."""

    def launch(self, kernel: str, threads: int, *arguments: int) -> None:
        """Run a kernel on this many threads. It receives `threads` as its first argument."""

    def wait(self) -> None: ...

    def borrow(self, array: Any) -> DeviceArray:
        """Wrap the caller's contiguous GPU array without a copy, once the work that fills it is done."""

    def answers(self, rows: int, width: int) -> DeviceArray:
        """Allocate an uninitialised int32 matrix, which the caller will keep."""
