"""As much of CuPy as kvbus uses, with the real kernels compiled for the CPU.

Work waits in its stream until someone waits for it. Memory starts as noise, is fenced, and turns to noise
again when it is freed. So a missing wait, a missing clear or a stray write shows in the answers.
"""

import ctypes
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kvbus.consumer.cuda.device import KERNELS

_FENCE, _NOISE = 256, 0xA5
_TO_DEVICE, _TO_HOST = 1, 2


@cache
def _compiled(code):
    text = (
        Path(__file__).with_suffix(".hpp").read_text() + code + "".join(f"LAUNCHER({k})\n" for k in KERNELS)
    )
    checks = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fsanitize=alignment,bounds,shift",
        "-fsanitize-undefined-trap-on-error",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-O1", *checks, "-shared", "-fPIC", "-pthread", "-xc++", "-"]
        subprocess.run([*command, "-o", f"{folder}/kernels.so"], input=text, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Array:
    """On the "device", so NumPy cannot read it."""

    def __init__(self, held):
        self._held, self.shape, self.size, self.dtype, self.flags = (
            held,
            held.shape,
            held.size,
            held.dtype,
            held.flags,
        )
        self.data, self.device = SimpleNamespace(ptr=held.ctypes.data), SimpleNamespace(id=0)

    def __len__(self):
        return len(self._held)

    def __getitem__(self, part):
        return Array(self._held[part])

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        return self

    def get(self):
        return self._held.copy()


class Stream:
    def __init__(self, local):
        self.ptr, self.work, self._local = self, deque(), local

    def __enter__(self):
        self._local.stream = self

    def __exit__(self, *_):
        self._local.stream = None

    def synchronize(self):
        while self.work:
            self.work.popleft()()


class Allocation:
    def __init__(self, cupy, size, stream):
        held = np.full(size + 2 * _FENCE + 16, _NOISE, np.uint8)
        start = _FENCE + -held.ctypes.data % 16
        self.ptr = held.ctypes.data + start

        def release():
            assert (held[:start] == _NOISE).all() and (held[start + size :] == _NOISE).all(), "a stray write"
            held[:] = _NOISE

        def free():
            cupy.used -= size
            stream.work.append(release)

        weakref.finalize(self, free)


class StandIn:
    """In place of the module `cupy`."""

    def __init__(self, gpus=1):
        self.memory, self.used, self.peak = float("inf"), 0, 0
        self._local = threading.local()
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDevice=lambda: 0,
            setDevice=lambda number: None,
            getDeviceCount=lambda: gpus,
            memcpyHostToDevice=_TO_DEVICE,
            memcpyDeviceToHost=_TO_HOST,
            memcpyAsync=self._copy,
            memsetAsync=lambda ptr, value, size, stream: stream.work.append(
                lambda: ctypes.memset(ptr, value, size)
            ),
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            compiler=SimpleNamespace(CompileException=subprocess.CalledProcessError),
            driver=SimpleNamespace(ctxGetCurrent=lambda: 0, ctxSetCurrent=lambda context: None),
            Stream=lambda non_blocking: Stream(self._local),
            get_current_stream=lambda: getattr(self._local, "stream", None) or Stream(self._local),
            malloc_async=self._allocate,
            alloc_pinned_memory=bytearray,
        )

    def RawModule(self, code, options):
        return SimpleNamespace(get_function=lambda name: self._kernel(_compiled(code)[f"launch_{name}"]))

    def empty(self, shape, dtype):
        return Array(np.full(shape, _NOISE, dtype))

    def asarray(self, array):
        return Array(np.array(array))

    def from_dlpack(self, array):
        return array.__dlpack__()

    def _allocate(self, size):
        if self.used + size > self.memory:
            raise CUDARuntimeError(2)
        self.used += size
        self.peak = max(self.peak, self.used)
        return Allocation(self, size, self._local.stream)

    def _copy(self, to, origin, size, kind, stream):
        origin = ctypes.string_at(origin, size) if kind == _TO_DEVICE else origin
        stream.work.append(lambda: ctypes.memmove(to, origin, size))

    def _kernel(self, launcher):
        launcher.restype = ctypes.c_bool

        def launch(grid, block, arguments):
            assert grid[0] > 0 and all(isinstance(word, np.uint64) for word in arguments)
            words = (ctypes.c_uint64 * len(arguments))(*map(int, arguments))

            def run():
                assert launcher(*grid, *block, words, ctypes.c_size_t(len(words))), "the wrong arguments"

            self._local.stream.work.append(run)

        return launch
