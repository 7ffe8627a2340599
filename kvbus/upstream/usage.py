"""Finds the `usage` objects in a response, wherever they stand. No I/O."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from kvbus.upstream.parsing import Bytes

_KEY = b'"usage"'  # inside a JSON string the quotes would be escaped, so generated text cannot have this
_OBJECT_FOLLOWS = re.compile(rb"\s*:\s*(?=\{)")
_LONGEST_USAGE = 4 << 10  # bytes
_COUNTS = ("prompt_tokens", "input_tokens", "output_tokens")
_DECODER = json.JSONDecoder()


class _HasUsage(msgspec.Struct, gc=False):
    usage: dict[str, Any] | None = None


class _Answer(_HasUsage, gc=False):
    """A whole response, or one event of a stream. A tool's parameter of the same name is at none of these places."""

    response: _HasUsage | None = None
    message: _HasUsage | None = None


_decode = msgspec.json.Decoder(_Answer).decode


def usages(text: Bytes) -> Iterator[dict[str, Any]]:
    """Those in a response or in a part of one, whether it was streamed or not, from the last to the first."""
    stop = len(text)
    while (at := text.rfind(_KEY, 0, stop)) >= 0:
        start = text.rfind(b"\n", 0, at) + 1
        if text.startswith(b"data:", start):
            end = text.find(b"\n", at)
            whole = text[start + len(b"data:") : end if end >= 0 else None]
        else:
            start, whole = 0, text
        try:
            answer = _decode(whole)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            yield from _in_fragment(text[start:stop])
        else:
            if usage := answer.usage or (answer.response or answer.message or answer).usage:
                yield usage
        stop = start


def _in_fragment(text: Bytes) -> Iterator[dict[str, Any]]:
    """With no way to tell how deep a key is, take the objects that hold a count of tokens."""
    at = len(text)
    while (at := text.rfind(_KEY, 0, at)) >= 0:
        if found := _OBJECT_FOLLOWS.match(text, at + len(_KEY)):
            with suppress(ValueError, RecursionError):
                near = text[found.end() : found.end() + _LONGEST_USAGE]
                usage = _DECODER.raw_decode(near.decode(errors="replace"))[0]
                if any(type(usage.get(key)) is int for key in _COUNTS):
                    yield usage
