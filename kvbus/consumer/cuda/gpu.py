"""A `Device` through CuPy. Nothing here waits for the whole GPU, or changes the caller's stream."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus.base.errors import KvbusError
from kvbus.consumer.cuda.device import KERNELS, OPTIONS, DeviceArray, Memory, source

_THREADS_PER_BLOCK = 128
_OUT_OF_MEMORY, _STUB_DRIVER, _OLD_DRIVER = 2, 34, 35  # cudaError_t


def open_gpu(name: str) -> "Gpu":
    """Open the current GPU ("cuda") or a numbered one ("cuda:1"), and compile the kernels.

    Raises:
        ValueError: The name has neither form.
        KvbusError: CuPy, the driver, the GPU or the compiler is missing. The message says which.
    """
    if not (parsed := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f'the device must be "cpu", "cuda" or one such as "cuda:1", not {name!r}')
    needs = f'device="{name}" needs'
    try:
        import cupy
    except ImportError as error:
        raise KvbusError(f"{needs} CuPy, which the extra kvbus[cuda] installs: {error}") from None
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status in (_STUB_DRIVER, _OLD_DRIVER):
            raise KvbusError(
                f"{needs} an NVIDIA driver as new as CuPy's CUDA; install one: {error}"
            ) from None
        raise KvbusError(f"{needs} a GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES: {error}") from None
    number = int(parsed[1]) if parsed[1] else runtime.getDevice()
    if number >= count:
        raise KvbusError(f"{needs} a GPU of that number, but there are {count}, counted from 0")
    try:
        return Gpu(cupy, number)
    except (MemoryError, RuntimeError, OSError, ImportError, cupy.cuda.compiler.CompileException) as error:
        raise KvbusError(
            f"{needs} free GPU memory, and NVRTC with CUDA's headers, which kvbus[cuda] installs: {error}"
        ) from None


class Gpu:
    """The `Device` for a real GPU."""

    def __init__(self, cupy: Any, number: int) -> None:
        self._cupy, self._runtime, self._number = cupy, cupy.cuda.runtime, number
        with self.current():
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._module = cupy.RawModule(code=source(), options=OPTIONS)
            self._kernels = {name: self._module.get_function(name) for name in KERNELS}
            self.allocate(1)  # so that a GPU with no stream-ordered allocator is refused now

    @contextmanager
    def current(self) -> Iterator[None]:
        # CuPy's `with Device(n)` ends by selecting the GPU from before, which is GPU 0 in a new thread, and
        # selecting a GPU creates a context there. Putting back the thread's context, or its lack of one, does not.
        driver = self._cupy.cuda.driver
        before = driver.ctxGetCurrent()
        self._runtime.setDevice(self._number)
        try:
            yield
        finally:
            driver.ctxSetCurrent(before)

    def allocate(self, size: int) -> Memory:
        # CuPy's pool is avoided: it gives memory back by cudaFree, which waits for the whole GPU.
        try:
            with self._stream:
                memory: Memory = self._cupy.cuda.malloc_async(size)
        except self._runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError("the GPU's memory is full") from None
            raise
        return memory

    def zero(self, ptr: int, size: int) -> None:
        self._runtime.memsetAsync(ptr, 0, size, self._stream.ptr)

    def upload(self, ptr: int, array: NDArray[Any]) -> None:
        self._copy(ptr, array.ctypes.data, array.nbytes, self._runtime.memcpyHostToDevice)

    def download(self, array: NDArray[Any], ptr: int) -> None:
        self._copy(array.ctypes.data, ptr, array.nbytes, self._runtime.memcpyDeviceToHost)
        self.wait()

    def launch(self, kernel: str, threads: int, *arguments: int) -> None:
        words = tuple(map(np.uint64, (threads, *arguments)))
        with self._stream:
            self._kernels[kernel]((-(-threads // _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), words)

    def wait(self) -> None:
        self._stream.synchronize()

    def borrow(self, array: Any) -> DeviceArray:
        # DLPack and the CUDA array interface both either wait for the producer's work, or order it before
        # CuPy's current stream. So it is enough to wait for that stream.
        array = self._cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else self._cupy.asarray(array)
        self._cupy.cuda.get_current_stream().synchronize()
        if array.size and array.device.id != self._number:
            raise ValueError(
                f"the tokens are on GPU {array.device.id}, and the index is on {self._number}; "
                "move the tokens to the index's GPU"
            )
        if not array.flags.c_contiguous:
            raise TypeError("tokens on a GPU must be contiguous; pass a contiguous copy")
        return DeviceArray(array, array.data.ptr, array.dtype)

    def answers(self, rows: int, width: int) -> DeviceArray:
        array = self._cupy.empty((rows, width), np.int32)
        self._cupy.cuda.get_current_stream().synchronize()  # work queued there may still use that memory
        return DeviceArray(array, array.data.ptr, array.dtype)

    def _copy(self, to: int, origin: int, size: int, kind: int) -> None:
        if size:
            self._runtime.memcpyAsync(to, origin, size, kind, self._stream.ptr)
