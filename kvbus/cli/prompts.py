"""Prompts and options as they are typed on the command line."""

import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import Media
from kvbus.base.text import decode_text
from kvbus.plugin import Prompt


def read_prompt(words: list[str], adapter: str | None, salt: str | None, media: Iterable[str]) -> Prompt:
    """Parse token ids that have spaces or commas between them, or are a JSON list. `-` reads standard input."""
    text = decode_text(sys.stdin.buffer.read(), "standard input") if words == ["-"] else " ".join(words)
    tokens = []
    for number, word in enumerate(re.findall(r"[^\s,\[\]]+", text), 1):
        if not re.fullmatch(r"[0-9]{1,10}", word) or int(word) >= 2**32:
            raise KvbusError(
                f"token {number} is not an integer from 0 to 4294967295; give token ids, not text"
            )
        tokens.append(int(word))
    items, lengths = [], []
    for given in media:
        if not (parts := re.fullmatch(r"(.+)@([0-9]{1,9})(?:\+([0-9]{1,9}))?", given)):
            raise KvbusError(
                f"--media {given!r} is not ID@OFFSET or ID@OFFSET+LENGTH; write it like img-1@32+64"
            )
        items.append(Media(parts[1], int(parts[2])))
        lengths.append(int(parts[3]) if parts[3] else None)
    return Prompt(tokens, adapter, salt, items, lengths)


def read_options(pairs: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE pairs. A list or a table is written as JSON."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise KvbusError(f"--option {key!r} has no value; write it as KEY=VALUE")
        options[key] = value
        if value.startswith(("[", "{")):
            with suppress(ValueError):
                options[key] = json.loads(value)
    return options
