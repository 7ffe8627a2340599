"""Reads a text file line by line, whether or not it is gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from kvbus.base.errors import KvbusError

_GZIP_MAGIC = b"\x1f\x8b"


def numbered_lines(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its line number in the file, counted from 1.

    The file is UTF-8, with or without a byte order mark. Gzip is recognised by content, not by name.

    Raises:
        KvbusError: The file cannot be read, is damaged, is not UTF-8, or has a line of `longest`
            characters or more.
    """
    number = 0
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
            with io.TextIOWrapper(data, encoding="utf-8-sig") as text:
                while line := text.readline(longest):
                    number += 1
                    if len(line) == longest:
                        raise KvbusError(
                            f"{path}: line {number} is over {longest >> 20} MiB; "
                            "check that the file has one record on each line"
                        )
                    if line.strip():
                        yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise KvbusError(
            f"{path}: the gzip data is damaged or cut short after line {number}; copy the file again"
        ) from None
    except OSError as error:
        raise KvbusError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise KvbusError(f"{path}: is not UTF-8 text, plain or gzipped; save it as UTF-8") from None
