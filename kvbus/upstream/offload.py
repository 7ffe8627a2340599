"""Does the work on a large body in another process, so that it cannot stall other requests.

A thread would not do: parsing JSON holds the GIL from start to end, which is seconds for 100 MiB of small
objects. Nor would `ProcessPoolExecutor`, which copies the body with the GIL held, and so stopped the event
loop 30 times as long for a body of 100 MiB. This module is also the program that those processes run.
"""

import asyncio
import gc
import logging
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from typing import IO, Any, TypeVar, cast

from kvbus.base.tracebacks import type_and_place
from kvbus.http.errors import RequestError, Unavailable

log = logging.getLogger("kvbus")

LARGE = 1 << 20  # bytes; the worst JSON of this size takes some tens of milliseconds to parse

_MOST_PROCESSES = 2
_Result = TypeVar("_Result")


class Offloader:
    """Starts its processes when they are first needed, and keeps them."""

    def __init__(self, large: float = LARGE) -> None:
        """Inputs of up to `large` bytes are handled in this process."""
        self._large = large
        self._threads = ThreadPoolExecutor(_MOST_PROCESSES, "kvbus offload")  # each talks to one process
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by thread

    async def run(self, size: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call `function`, in another process if the `size` of its input in bytes is large.

        Its result has to be quick to unpickle, and it may raise a RequestError.
        """
        if size <= self._large:
            return function(*arguments)
        loop = asyncio.get_running_loop()
        result, warnings = await loop.run_in_executor(self._threads, self._ask, (function, arguments))
        for warning in warnings:
            log.warning("%s", warning)
        if isinstance(result, RequestError):
            raise result
        return cast(_Result, result)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
            process.wait()

    def _ask(self, call: object) -> tuple[object, list[str]]:
        # Given a file, pickle moves large bytes without copying them, and so with the GIL released.
        thread = threading.get_ident()
        try:
            if thread not in self._processes or self._processes[thread].poll() is not None:
                # In a session of its own, Ctrl-C does not end it before the router's last requests.
                self._processes[thread] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
            process = self._processes[thread]
            assert process.stdin and process.stdout
            _send(call, process.stdin)
            return cast(tuple[object, list[str]], pickle.load(process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            if ended := self._processes.pop(thread, None):
                ended.kill()
                ended.wait()
            cause = "the process that reads large bodies ended, perhaps for lack of memory"
            return Unavailable(f"{cause}; send a smaller body"), []


def _send(value: object, file: IO[bytes]) -> None:
    pickle.dump(value, file, protocol=5)
    file.flush()


def _answer(function: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    try:
        return function(*arguments)
    except RequestError as error:
        return error.with_traceback(None)
    except Exception as error:  # its text could quote the body
        log.warning("a large body could not be read: %s", type_and_place(error))
        return RequestError("the router failed to read this body; its log says where")


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr  # a plugin may print
    log.addHandler(warnings := BufferingHandler(sys.maxsize))
    gc.disable()  # parsed JSON has no cycles, and looking for them would take most of the time
    try:
        while True:
            result = _answer(*pickle.load(sys.stdin.buffer))
            _send((result, [record.getMessage() for record in warnings.buffer]), answers)
            del result
            warnings.flush()
            gc.collect(0)
    except (EOFError, OSError, pickle.UnpicklingError):  # the router has ended
        pass


if __name__ == "__main__":
    _serve()
