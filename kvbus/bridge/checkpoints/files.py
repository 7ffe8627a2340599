"""Names, writes and sets aside the files in which a bridge keeps its workers' state."""

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from blake3 import blake3


def file_stem(name: str, *, distinct_by: bytes = b"") -> str:
    """A file name that is safe and readable, and differs for each `name` and `distinct_by`."""
    readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64].lstrip(".")
    return f"{readable}-{blake3(name.encode() + distinct_by).hexdigest(4)}"


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """After a crash the file has its old content or its new. Only its owner can read it."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # The new name is durable only once the folder is. Some file systems cannot sync a folder.
    with suppress(OSError), ExitStack() as stack:
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        os.fsync(folder)


def set_aside(path: Path) -> str:
    """Rename a file that cannot be used, and return its new name."""
    aside = path.with_suffix(".unusable")
    with suppress(OSError):
        path.replace(aside)
    return aside.name
