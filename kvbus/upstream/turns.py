"""Digests of a request's first turns, by which a conversation is recognized without its tokens. No I/O."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from kvbus.plugin import Body

TEXT_STEP = 512  # characters of a plain text that count as one turn

_BEFORE_THE_TURNS = ("model", "lora_path", "lora_request")
_TURNS = ("messages", "input", "prompt")
_SYSTEM_ROLES = ("system", "developer")
_MOST_TURNS = 4096
# These change no token of the prompt, and may differ in each turn. Any other field is taken to change some.
_NOT_IN_THE_PROMPT = frozenset(
    (
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "stop", "stop_sequences"),
        *("temperature", "top_p", "top_k", "seed", "n", "stream", "stream_options", "store", "include"),
        *("user", "metadata", "client_metadata", "prompt_cache_key", "priority", "request_id", "rid"),
    )
)
_DIGESTED_APART = frozenset((*_BEFORE_THE_TURNS, *_TURNS, "instructions", "system", "tools"))


class Parts(msgspec.Struct, frozen=True, gc=False):
    """A checksum of each part of a request by itself, which shows the parts that have changed. See `size_of`."""

    system: int = 0
    tools: int = 0
    messages: Sequence[int] = ()  # or the steps of a plain text
    first_turn: int = 0  # the messages before this one are the system prompt
    is_text: bool = False


class Turns(NamedTuple):
    """What a later turn of the same conversation has in common with a request."""

    digests: Sequence[bytes] = ()  # of the first turn, of the first two turns, and so on
    options: bytes = b""  # a digest of the other fields that may change the prompt's tokens
    stamps: bytes = b""  # a digest of the system blocks that the two above leave out, as some engines do
    is_whole: bool = False  # whether the last digest covers all the turns
    rest_of_text: str = ""  # of a plain text, what follows its last whole step
    parts: Parts = Parts()


def turns_field(body: Body) -> str | None:
    """The name of the field that holds the body's turns, or its plain text."""
    return next((field for field in _TURNS if body.get(field)), None)


def read_turns(body: Body, stamp_starts: tuple[str, ...] = ()) -> Turns:
    """A system block that begins with one of `stamp_starts` may change in each turn of a conversation."""
    stamps: list[Any] = []
    system = body.get("system")
    if isinstance(system, list):
        stamps = [block for block in system if _is_stamp(block, stamp_starts)]
        system = [_unmarked(block) for block in system if block not in stamps]
    tools = body.get("tools")
    if isinstance(tools, list):
        tools = list(map(_unmarked, tools))
    hasher = blake3(msgspec.json.encode(list(map(body.get, _BEFORE_THE_TURNS))))
    instructions = body.get("instructions")
    has_system = system is not None or instructions is not None
    system_checksum = _add_part(hasher, {"system": system, "instructions": instructions}) if has_system else 0
    tools_checksum = _add_part(hasher, {"tools": tools}) if tools is not None else 0
    prompt = body.get(turns_field(body) or "")
    digests: list[bytes] = []
    checksums = array("Q")
    first_turn = 0
    for turn in _turns(prompt):
        if first_turn == len(digests) and isinstance(turn, dict) and turn.get("role") in _SYSTEM_ROLES:
            first_turn += 1
        checksums.append(_add_part(hasher, turn))
        digests.append(hasher.digest(16))
    options = {k: v for k, v in body.items() if k not in _NOT_IN_THE_PROMPT and k not in _DIGESTED_APART}
    is_whole = 0 < len(digests) < _MOST_TURNS
    return Turns(
        digests=digests,
        options=_digest(options),
        stamps=_digest(stamps),
        is_whole=is_whole,
        rest_of_text=prompt[len(digests) * TEXT_STEP :] if is_whole and isinstance(prompt, str) else "",
        parts=Parts(
            system=system_checksum,
            tools=tools_checksum,
            messages=checksums,
            first_turn=first_turn,
            is_text=isinstance(prompt, str),
        ),
    )


def size_of(checksum: int) -> int:
    """The bytes of the part that has this checksum."""
    return checksum >> 32


def keyed(digests: Sequence[bytes], secret: bytes, salt: str | None) -> list[int]:
    """The digests as numbers that may go on the bus. They differ for each salt, and need the secret to test."""
    key = blake3(msgspec.msgpack.encode(["conversation", secret, salt])).digest()
    return [int.from_bytes(blake2b(digest, digest_size=8, key=key).digest()) for digest in digests]


def _add_part(hasher: blake3, part: Any) -> int:
    """Add a part to the digest of the whole, and return its checksum. That has no key, so it stays in the process."""
    encoded = msgspec.json.encode(part)
    hasher.update(digest := blake3(encoded).digest())
    return len(encoded) << 32 | int.from_bytes(digest[:4])


def _digest(value: Any) -> bytes:
    return blake3(msgspec.json.encode(value)).digest(16) if value else b""


def _is_stamp(block: Any, starts: tuple[str, ...]) -> bool:
    return isinstance(block, dict) and isinstance(text := block.get("text"), str) and text.startswith(starts)


def _turns(prompt: Any) -> Iterator[Any]:
    if isinstance(prompt, list):
        yield from map(_without_cache_marks, prompt[:_MOST_TURNS])
    elif isinstance(prompt, str):
        # Only whole steps, since the text that follows this one will extend its last.
        stops = range(TEXT_STEP, len(prompt) + 1, TEXT_STEP)[:_MOST_TURNS]
        yield from (prompt[stop - TEXT_STEP : stop] for stop in stops)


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
    if not isinstance(part, dict) or "cache_control" not in part:
        return part
    return {key: value for key, value in part.items() if key != "cache_control"}
