"""Gets a long conversation's tokens from those of its last request, by tokenizing only what is new. No I/O.

Two excerpts are tokenized: the conversation's start and its last old turns, with their texts cut short, and the same
with the new turns. Where the two results part, the new tokens begin. The join is proved if the first result ends in
the same tokens as the old prompt does. A template that renders an old turn anew makes them part too early.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from kvbus.plugin import Body
from kvbus.upstream.parsing import Bytes, parse_json
from kvbus.upstream.tokenizer.routes import Tokens
from kvbus.upstream.turns import TEXT_STEP, turns_field

_KEPT_CHARACTERS = 400  # at the end of each text of an old turn
_TEXT_FIELDS = ("text", "content", "output", "thinking", "reasoning", "reasoning_content", "description")
_OVERLAP = 8  # tokens before the join that must agree with the old prompt's
_LONGEST_OPENING = 48  # tokens with which a template opens the answer, and which the next turn may not repeat


class Excerpts(NamedTuple):
    """Two request bodies."""

    old: bytes
    new: bytes


def excerpts(body: Body | Bytes, old_turns: int, old_rest_of_text: str) -> Excerpts:
    """The excerpts of a request whose first `old_turns` are known. This may run in another process."""
    fields = parse_json(body, dict[str, Any]) if isinstance(body, bytes | bytearray) else body
    name = turns_field(fields)
    assert name
    turns = fields[name]
    if isinstance(turns, str):
        start, stop = (old_turns - 1) * TEXT_STEP, old_turns * TEXT_STEP
        old, new = turns[start:stop] + old_rest_of_text, turns[start:]
    else:
        old = _cut_short(_first_and_last(turns[:old_turns]))
        new = old + turns[old_turns:]
    rest = {**fields, **_short_preamble(fields)}
    return Excerpts(old=msgspec.json.encode(rest | {name: old}), new=msgspec.json.encode(rest | {name: new}))


def join(prompt: Tokens, old: Sequence[int], new: Tokens, *, is_text: bool) -> Tokens | None:
    """The new prompt, from the old `prompt` and the tokens of the two excerpts. None if the join is not proved."""
    shared = next((at for at, pair in enumerate(zip(old, new.ids, strict=False)) if pair[0] != pair[1]), None)
    shared = min(len(old), len(new.ids)) if shared is None else shared
    dropped = len(old) - shared
    # A text's old end may have been replaced, as when each request asks another question about one document.
    if shared < _OVERLAP or (dropped > _LONGEST_OPENING and not is_text):
        return None
    if list(prompt.ids[-(dropped + _OVERLAP) :]) != list(old[shared - _OVERLAP :]):
        return None
    kept = len(prompt.ids) - dropped
    media = [item for item in prompt.media if item.offset < kept]
    media += [
        item._replace(offset=item.offset - shared + kept) for item in new.media if item.offset >= shared
    ]
    return Tokens(array("I", prompt.ids[:kept]) + array("I", new.ids[shared:]), media, origin="imitated")


def _short_preamble(fields: Body) -> Body:
    """A little of the system prompt and of the tools stays, as a template may move them with each turn."""
    short = {
        name: _cut_short(fields[name], is_text=True) for name in ("system", "instructions") if name in fields
    }
    if isinstance(tools := fields.get("tools"), list) and not isinstance(fields.get("tool_choice"), dict):
        short["tools"] = _cut_short(tools[:1])
    return short


def _first_and_last(turns: list[Any]) -> list[Any]:
    """The turns before the assistant's first, and those from the start of its last answer. Roles still alternate."""
    starts = [
        at
        for at, turn in enumerate(turns)
        if _is_assistants(turn) and not (at and _is_assistants(turns[at - 1]))
    ]
    return [*map(_without_media, turns[: starts[0]]), *turns[starts[-1] :]] if starts else turns


def _without_media(turn: Any) -> Any:
    """An image in an opening turn would make each excerpt as costly as the whole."""
    if not isinstance(turn, dict) or not isinstance(parts := turn.get("content"), list):
        return turn
    texts = [part for part in parts if isinstance(part, dict) and "text" in part]
    return turn | {"content": texts or "."}


def _is_assistants(turn: Any) -> bool:
    if not isinstance(turn, dict):
        return False
    # In Responses, an item with no role is the assistant's reasoning or call, or else a call's output.
    return bool(
        turn["role"] == "assistant" if "role" in turn else not str(turn.get("type")).endswith("_output")
    )


def _cut_short(value: Any, *, is_text: bool = False) -> Any:
    if isinstance(value, str):
        return value[-_KEPT_CHARACTERS:] if is_text else value
    if isinstance(value, list):
        return [_cut_short(each) for each in value]
    if isinstance(value, dict):
        return {key: _cut_short(each, is_text=key in _TEXT_FIELDS) for key, each in value.items()}
    return value
