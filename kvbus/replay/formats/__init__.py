"""Reads the trace formats, which are told apart by their content. docs/guides/simulate.md lists them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from kvbus.analytics.traced import Recorded
from kvbus.base.errors import KvbusError
from kvbus.base.lines import numbered_lines
from kvbus.replay.formats.agent_sessions import session_lines
from kvbus.replay.formats.request_lines import RequestLines
from kvbus.replay.spec import Traffic
from kvbus.replay.trace import TraceLine

LONGEST_LINE = 16 << 20
_LONGEST_SESSION = 256 << 20  # characters of a file that is one JSON object

_SUFFIXES = (".json", ".json.gz", ".jsonl", ".jsonl.gz")
_decode = msgspec.json.Decoder(dict[str, Any]).decode
_MISTAKES = (ValueError, msgspec.MsgspecError, RecursionError)
_LINE_FORM = "Each line is one JSON object with timestamp, input_length, output_length and hash_ids"
_SESSION_FORM = (
    "Each of a session's `requests` has t, in, out and hash_ids, and its `hash_id_scope` is local or global"
)


class _RouterLine(msgspec.Struct):
    timestamp: float
    recorded: Recorded


def read_recorded(path: Path) -> list[tuple[float, Recorded]]:
    """Return what routers have recorded of each request, with its timestamp. `read` reports any mistakes."""
    found = []
    decode = msgspec.json.Decoder(_RouterLine, strict=False).decode  # as lenient as `read`
    with suppress(KvbusError):
        # A pipe can be read only once.
        for file in filter(Path.is_file, _files(path)):
            for _, text in _objects(file):
                if '"hash_tokens"' not in text:
                    break
                with suppress(*_MISTAKES):
                    line = decode(text)
                    found.append((line.timestamp, line.recorded))
    return found


def read(path: Path, traffic: Traffic) -> tuple[list[TraceLine], list[str]]:
    """Return the requests of a file or a folder of them, and any doubts about how they were read.

    Raises:
        KvbusError: A file or a line is bad, or there is no request.
    """
    lines: list[TraceLine] = []
    rows = RequestLines(traffic)
    for file in _files(path):
        for number, text in _objects(file):
            try:
                fields = {key.lower(): value for key, value in _decode(text).items()}
                is_session = "requests" in fields and "input_length" not in fields
                lines += session_lines(fields, traffic) if is_session else [rows.parse(fields)]
                if lines and lines[-1].chunk_tokens != lines[0].chunk_tokens:
                    raise ValueError(
                        "its hash ids are of another size than the earlier ones; split the trace"
                    )
            except _MISTAKES as error:
                remedy = _SESSION_FORM if '"requests"' in text else _LINE_FORM
                raise KvbusError(f"{file}: line {number}: {error}. {remedy}") from None
    if not lines:
        raise KvbusError(f"{path}: has no requests; give a trace with one on each line")
    return lines, rows.doubts()


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.glob("*") if file.name.lower().endswith(_SUFFIXES)):
        return files
    raise KvbusError(
        f"{path}: has no `.json` files or `.jsonl` files; give a folder of sessions or traces, or one trace's file"
    )


def _objects(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number or, for a `.json` file that is one object, the whole of it."""
    is_json = ".json" in (suffix.lower() for suffix in path.suffixes)
    lines = numbered_lines(path, _LONGEST_SESSION if is_json else LONGEST_LINE)
    if not (first := next(lines, None)):
        return
    if not is_json or first[1].rstrip().endswith("}"):
        yield from chain([first], lines)
        return
    parts, size = [], 0
    for _, text in chain([first], lines):
        parts.append(text)
        if (size := size + len(text)) > _LONGEST_SESSION:
            raise KvbusError(
                f"{path}: is over {_LONGEST_SESSION >> 20} MiB; put each session in its own file"
            )
    yield first[0], "".join(parts)
