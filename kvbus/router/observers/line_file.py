"""A file to which whole lines are appended, and which may be rotated or deleted meanwhile."""

import errno
import os
from contextlib import suppress
from io import FileIO
from pathlib import Path


class LineFile:
    """Any failure is an OSError. There is no buffer, as one that cannot be flushed keeps a full disk's file open."""

    def __init__(self, path: str | Path, *, mode: int = 0o666) -> None:
        self._path = path
        self._mode = mode
        self._file = self._open()

    def append(self, line: bytes) -> None:
        self.let_go_if_moved()
        if self._file.closed:
            self._file = self._open()
        if (written := self._file.write(line)) < len(line):
            self._file.truncate(self._file.tell() - written)  # a reader would stumble over half a line
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def let_go_if_moved(self) -> None:
        """A deleted file takes up its room on the disk for as long as it is open."""
        with suppress(OSError):
            if self._file.closed or os.path.samestat(os.stat(self._path), os.fstat(self._file.fileno())):
                return
        self._file.close()

    def close(self) -> None:
        self._file.close()

    def _open(self) -> FileIO:
        return FileIO(self._path, "a", opener=lambda name, flags: os.open(name, flags, self._mode))
