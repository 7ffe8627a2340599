"""Requests, from a Mooncake trace or the built-in workload, and the cache blocks of their prompts."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvbus.base.errors import KvbusError
from kvbus.plugin.ledger import Scope

LONGEST_LINE = 16 << 20
MOST_TOKENS = 1 << 24
_LONGEST_MS = 366 * 86_400_000
_Length = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]


class Line(Struct, gc=False):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # ms
    input_length: Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
    output_length: _Length
    hash_ids: list[int | str]
    adapter: str | None = None
    salt: str | None = None


class Entry(Struct, gc=False):
    at_ms: float
    prompt: int
    output: int
    spans: list[range]  # the numbers of its blocks
    scope: Scope

    def fits(self, tokens: int) -> bool:
        return self.prompt + self.output - 1 <= tokens  # the last token is never cached


class Trace:
    def __init__(self, lines: Iterable[Line], chunk_tokens: int, block_size: int, speedup: float) -> None:
        stride = -(-chunk_tokens // block_size)  # the most blocks that end in one chunk
        self._scopes = {Scope(): 0}
        self.entries: list[Entry] = []
        numbers: dict[tuple[int, int | str], int] = {}
        for line in lines:
            spans, chunk, start, stop = [], 0, 0, 0
            for at, name in enumerate(line.hash_ids):
                # An id that recurs after another prefix is another chunk.
                chunk = numbers.setdefault((chunk, name), len(numbers) + 1)
                if chunk * stride != stop:
                    spans.append(range(start, stop))
                    start = stop = chunk * stride
                end = min((at + 1) * chunk_tokens, line.input_length)
                stop += end // block_size - at * chunk_tokens // block_size
            spans.append(range(start, stop))
            scope = Scope(line.adapter or None, line.salt or None)
            self._scopes.setdefault(scope, len(self._scopes))
            output = max(line.output_length, 1)
            self.entries.append(Entry(line.timestamp, line.input_length, output, spans, scope))
        if (len(numbers) + 1) * stride >> 32:
            raise KvbusError("the trace has over 2^32 distinct blocks; raise the block size, or split it")
        self.entries.sort(key=lambda entry: entry.at_ms)
        first = self.entries[0].at_ms
        for entry in self.entries:
            entry.at_ms = (entry.at_ms - first) / speedup
        if self.entries[-1].at_ms > _LONGEST_MS:
            raise KvbusError("the trace spans over a year; give every `timestamp` in milliseconds")

    def blocks(self, entry: Entry) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A number for each whole block of the prompt, that names its prefix: without its scope, and with."""
        content = tuple(chain.from_iterable(entry.spans))
        scope = self._scopes[entry.scope] << 32
        return content, tuple([scope + number for number in content]) if scope else content


def read(path: Path, chunk_tokens: int) -> Iterator[Line]:
    number = found = 0
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            with io.TextIOWrapper(data, encoding="utf-8-sig") as text:
                while line := text.readline(LONGEST_LINE):
                    number += 1
                    if len(line) == LONGEST_LINE:
                        raise ValueError(f"it is over {LONGEST_LINE >> 20} MiB")
                    if line.strip():
                        found += 1
                        yield _parse(line, chunk_tokens)
    except UnicodeDecodeError:
        raise KvbusError(f"{path}: is not UTF-8 text; give JSON Lines in UTF-8, plain or gzipped") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise KvbusError(f"{path}: the gzip data is damaged after line {number}; copy it again") from None
    except OSError as error:
        raise KvbusError(f"{path}: {error.strerror}; check the path") from None
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise KvbusError(
            f"{path}: line {number}: {error}. "
            "Each line is one JSON object with timestamp, input_length, output_length and hash_ids"
        ) from None
    if not found:
        raise KvbusError(f"{path}: has no requests; give a trace with one on each line")


_decode = msgspec.json.Decoder(dict[str, Any]).decode


def _parse(text: str, chunk_tokens: int) -> Line:
    fields = {key.lower(): value for key, value in _decode(text).items()}
    line = msgspec.convert(fields, Line, strict=False)
    if not line.input_length // chunk_tokens <= len(line.hash_ids) <= -(-line.input_length // chunk_tokens):
        raise ValueError(
            f"{len(line.hash_ids)} `hash_ids` of {chunk_tokens} tokens do not make an `input_length` of "
            f"{line.input_length}; correct it, or set --trace-block-size"
        )
    return line
