import itertools
import os
import socket
from contextlib import ExitStack, suppress

# Below the range that outgoing connections take, so that a port stays free until its test binds it.
_candidates = itertools.count(os.getpid() * 997, 8)
# For the same reason, each process of a parallel run has a range of its own.
_SPAN = 22_000 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) // 8 * 8
_LOWEST = 10_000 + _SPAN * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))


def free_ports(count=2):
    """The first of `count` free ports in a row, up to 8."""
    while True:
        first = _LOWEST + next(_candidates) % (_SPAN - 8)
        with ExitStack() as stack, suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def free_endpoint():
    """Also fit for a bus, which takes the next port too."""
    return f"tcp://127.0.0.1:{free_ports()}"
