"""Digests of a request's first turns, by which a conversation is recognised without its tokens. No I/O."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from blake3 import blake3

from kvbus.plugin import Body

# The fields that come before the turns in a prompt, or that keep its cache apart.
_SETTING = ("model", "lora_path", "lora_request", "system", "instructions", "tools")
_TURNS = ("messages", "input", "prompt")
_TEXT_STEP = 512  # characters of a plain text that count as one turn
_MOST_TURNS = 2048


def turn_digests(body: Body) -> list[bytes]:
    """A digest of the first turn, one of the first two turns, and so on."""
    hasher = blake3(msgspec.json.encode([body.get(field) for field in _SETTING]))
    digests = []
    for turn in _turns(next((body[field] for field in _TURNS if body.get(field)), None)):
        hasher.update(msgspec.json.encode(turn))
        digests.append(hasher.digest(16))
    return digests


def under_salt(digests: Sequence[bytes], salt: str) -> list[bytes]:
    """The digests of the same turns in the cache that this salt selects."""
    key = blake3(salt.encode()).digest()
    return [blake3(digest, key=key).digest(16) for digest in digests]


def _turns(prompt: Any) -> Iterator[Any]:
    if isinstance(prompt, list):
        yield from map(_without_cache_marks, prompt[:_MOST_TURNS])
    elif isinstance(prompt, str):
        # Only whole steps, since the text that follows this one will extend its last.
        stops = range(_TEXT_STEP, len(prompt) + 1, _TEXT_STEP)[:_MOST_TURNS]
        yield from (prompt[stop - _TEXT_STEP : stop] for stop in stops)


def _without_cache_marks(turn: Any) -> Any:
    """Clients of Anthropic's API move `cache_control` to the latest turn, which changes no token.

    A plain text cannot carry that mark, so they send it as a list of one part while it is the latest.
    """
    if not isinstance(turn, dict) or not isinstance(parts := turn.get("content"), list):
        return turn
    match unmarked := [_unmarked(part) for part in parts]:
        case [{"type": "text", "text": text}]:
            return {**turn, "content": text}
    return {**turn, "content": unmarked}


def _unmarked(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return {key: value for key, value in part.items() if key != "cache_control"}
