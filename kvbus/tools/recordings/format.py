"""Reads a recording: JSON Lines, gzipped or not, of a header and then messages and probes in time order."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import Media
from kvbus.base.lines import numbered_lines
from kvbus.plugin import RecordingHeader

LONGEST_LINE = 256 << 20

_U32 = Annotated[int, Meta(ge=0, lt=2**32)]


class Header(RecordingHeader, tag="header"):
    pass


class RecordedMessage(msgspec.Struct, tag="message"):
    frames: list[bytes]  # those of a ZMQ message, or one HTTP body


class _MediaItem(msgspec.Struct):
    id: str
    offset: _U32


class Probe(msgspec.Struct, tag="probe"):
    """A prompt, and how many of its tokens the engine had cached after all the earlier messages."""

    tokens: list[_U32]
    cached_tokens: int
    adapter: str | None = None
    salt: str | None = None
    items: list[_MediaItem] | None = msgspec.field(default=None, name="media")
    full_attention_tokens: int | None = None  # the best answer possible if the events omit sliding windows

    @property
    def media(self) -> list[Media]:
        return [Media(item.id, item.offset) for item in self.items or ()]


_decode = msgspec.json.Decoder(Header | RecordedMessage | Probe).decode


@dataclass(frozen=True)
class Recording:
    """A recording on disk. Each iteration reads the file again, and a bad file is a KvbusError."""

    path: Path
    header: Header

    @classmethod
    def open(cls, path: Path) -> "Recording":
        first = next(_records(path), None)
        if not isinstance(first, Header):
            raise KvbusError(f'{path}: does not begin with a line of "type": "header"; is it a recording?')
        return cls(path, first)

    def __iter__(self) -> Iterator[RecordedMessage | Probe]:
        records = _records(self.path)
        next(records)
        for record in records:
            if isinstance(record, Header):
                raise KvbusError(f"{self.path}: has a second header; keep each recording in its own file")
            yield record


def _records(path: Path) -> Iterator[Header | RecordedMessage | Probe]:
    for number, line in numbered_lines(path, LONGEST_LINE):
        try:
            yield _decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            remedy = "each line must be one JSON object: a header, a message or a probe"
            raise KvbusError(f"{path}: line {number}: {error}; {remedy}") from None
