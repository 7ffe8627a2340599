"""Requests, from a Mooncake trace or the built-in workload, and the cache blocks of their prompts."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvbus.base.errors import KvbusError
from kvbus.base.lines import numbered_lines
from kvbus.plugin.ledger import Scope

LONGEST_LINE = 16 << 20
MOST_TOKENS = 1 << 24
_LONGEST_MS = 366 * 86_400_000
_Length = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]


class TraceLine(Struct, gc=False):
    """One line of a Mooncake trace. Each of its `hash_ids` stands for one chunk of the prompt's tokens."""

    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # ms
    input_length: Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
    output_length: _Length
    hash_ids: list[int | str]
    adapter: str | None = None
    salt: str | None = None


class TraceRequest(Struct, gc=False):
    """One request to simulate: when it arrives, and its prompt and output lengths in tokens."""

    at_ms: float
    prompt: int
    output: int
    spans: list[range]  # the numbers of its prompt's cache blocks, as runs of consecutive numbers
    scope: Scope

    def fits(self, tokens: int) -> bool:
        return self.prompt + self.output - 1 <= tokens  # the last token is never cached


class Trace:
    """The requests in order of arrival, with their prompts' chunks divided into cache blocks.

    A trace has no tokens, so each distinct prefix that ends on a block boundary gets a number instead.
    """

    def __init__(
        self, lines: Iterable[TraceLine], chunk_tokens: int, block_size: int, speedup: float
    ) -> None:
        stride = -(-chunk_tokens // block_size)  # the most blocks that end in one chunk
        self._scopes = {Scope(): 0}
        self.entries: list[TraceRequest] = []
        numbers: dict[tuple[int, int | str], int] = {}
        for line in lines:
            spans, chunk, start, stop = [], 0, 0, 0
            for at, name in enumerate(line.hash_ids):
                # The same id after a different prefix is a different chunk.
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
            self.entries.append(TraceRequest(line.timestamp, line.input_length, output, spans, scope))
        if (len(numbers) + 1) * stride >> 32:
            raise KvbusError("the trace has over 2^32 distinct blocks; raise the block size, or split it")
        self.entries.sort(key=lambda entry: entry.at_ms)
        first = self.entries[0].at_ms
        for entry in self.entries:
            entry.at_ms = (entry.at_ms - first) / speedup
        if self.entries[-1].at_ms > _LONGEST_MS:
            raise KvbusError("the trace spans over a year; give every `timestamp` in milliseconds")

    def blocks(self, entry: TraceRequest) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return two numberings of the prompt's whole blocks, in which a number stands for a whole prefix.

        The first depends on the prompt alone, and the second on its adapter and salt too.
        """
        content = tuple(chain.from_iterable(entry.spans))
        scope = self._scopes[entry.scope] << 32
        return content, tuple([scope + number for number in content]) if scope else content


def read(path: Path, chunk_tokens: int) -> Iterator[TraceLine]:
    """Yield the lines of a trace file, plain or gzipped. A bad file or line raises a KvbusError."""
    found = False
    for number, text in numbered_lines(path, LONGEST_LINE):
        try:
            line = _parse(text, chunk_tokens)
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise KvbusError(
                f"{path}: line {number}: {error}. "
                "Each line is one JSON object with timestamp, input_length, output_length and hash_ids"
            ) from None
        found = True
        yield line
    if not found:
        raise KvbusError(f"{path}: has no requests; give a trace with one on each line")


_decode = msgspec.json.Decoder(dict[str, Any]).decode


def _parse(text: str, chunk_tokens: int) -> TraceLine:
    fields = {key.lower(): value for key, value in _decode(text).items()}
    line = msgspec.convert(fields, TraceLine, strict=False)
    if not line.input_length // chunk_tokens <= len(line.hash_ids) <= -(-line.input_length // chunk_tokens):
        raise ValueError(
            f"{len(line.hash_ids)} `hash_ids` of {chunk_tokens} tokens do not make an `input_length` of "
            f"{line.input_length}; correct it, or set --trace-block-size"
        )
    return line
