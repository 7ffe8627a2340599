"""File descriptors: how many the process may have, and what running out of them looks like."""

import errno
import os
import resource
from contextlib import ExitStack

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def is_shortage(error: BaseException) -> bool:
    """Whether the error comes from a lack of descriptors or memory, so that a later try may succeed."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def limit() -> float:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return float("inf") if soft == resource.RLIM_INFINITY else soft


def require_free(count: int) -> None:
    """Raise OSError unless this many more descriptors can be opened now."""
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
