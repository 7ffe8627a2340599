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
    """One text with no includes: NVRTC has no standard library, and CuPy's cache would not see them change."""
    package = Path(__file__).parents[2]
    text = "".join(f'#line 1 "{name}"\n{(package / name).read_text()}' for name in _FILES)
    return _CSTDINT + re.sub(r"#pragma once|#include <cstdint>", "", text)


class Memory(Protocol):
    """It is freed, in the stream's order, when the last reference goes."""

    @property
    def ptr(self) -> int: ...


class DeviceArray(NamedTuple):
    owner: Any
    ptr: int
    dtype: np.dtype[Any]


class Device(Protocol):
    """One stream of one GPU. Work runs in the order of the calls, which are made inside `current()`."""

    def current(self) -> AbstractContextManager[object]: ...

    def allocate(self, size: int) -> Memory:
        """Raises MemoryError."""

    def zero(self, ptr: int, size: int) -> None: ...

    def upload(self, ptr: int, array: NDArray[Any]) -> None:
        """A pinned array is read until the next `wait`, and any other at once."""

    def download(self, array: NDArray[Any], ptr: int) -> None:
        """Waits for it."""

    def launch(self, kernel: str, threads: int, *arguments: int) -> None:
        """`threads` is also the kernel's first argument."""

    def wait(self) -> None: ...

    def borrow(self, array: Any) -> DeviceArray:
        """The caller's contiguous array, with no copy, once the work that fills it is done."""

    def answers(self, rows: int, width: int) -> DeviceArray:
        """An int32 matrix for the caller to keep. Its contents are undefined."""
