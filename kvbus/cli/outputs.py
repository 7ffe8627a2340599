"""Checks the files that a command will write, before it starts on work that may take long."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvbus.base.errors import KvbusError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    taken = [os.path.realpath(path) for path in inputs if path]
    for path in filter(None, outputs):
        target = path if os.path.exists(path) else path.parent
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(target, os.W_OK):
            raise KvbusError(f"{path}: cannot be written; name a file in a folder that you may write")
        if (real := os.path.realpath(path)) in taken:
            raise KvbusError(f"{path}: this run already uses that file; give another name")
        taken.append(real)
