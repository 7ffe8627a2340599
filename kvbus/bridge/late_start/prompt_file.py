"""Reads the operator's hot prompts, for `kvbus bridge --prompts`."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import check_lengths
from kvbus.base.lines import numbered_lines

MOST_PROMPTS, MOST_CHARACTERS = 1000, 32 << 20

_Tokens = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
_FORMS = "give a list of token ids, a text in quotes, or a request with `prompt`, `messages` or `input`, on each line"


class _Fields(msgspec.Struct):
    """The fields of a line that kvbus itself reads. A request's others are for the engine's tokenizer."""

    model: str | None = None
    prompt: str | _Tokens | None = None
    messages: list[Any] | None = None
    input: str | list[Any] | None = None
    cache_salt: str | None = None


class HotPrompt(msgspec.Struct, frozen=True):
    """One line of the file, as an OpenAI request."""

    where: str
    body: dict[str, Any]


def read_prompts(path: Path) -> tuple[HotPrompt, ...]:
    """A fault is a KvbusError that names the line, but never quotes it."""
    prompts: list[HotPrompt] = []
    size = 0
    for number, line in numbered_lines(path, MOST_CHARACTERS):
        where, size = f"{path}: line {number}", size + len(line)
        if len(prompts) == MOST_PROMPTS or size > MOST_CHARACTERS:
            limits = f"{MOST_PROMPTS} prompts or {MOST_CHARACTERS >> 20} MiB"
            raise KvbusError(f"{path}: has over {limits}; keep the hottest")
        prompts.append(HotPrompt(where, _request_of(line, where)))
    if not prompts:
        raise KvbusError(f"{path}: has no prompts; {_FORMS}")
    return tuple(prompts)


def _request_of(line: str, where: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        raise KvbusError(f"{where} is not one whole JSON value; {_FORMS}") from None
    body = value if isinstance(value, dict) else {"prompt": value}
    try:
        fields = msgspec.convert(body, _Fields)
    except msgspec.ValidationError as error:
        raise KvbusError(f"{where} is not a prompt ({error}); {_FORMS}") from None
    try:
        check_lengths(fields.model or "", None, fields.cache_salt)
    except ValueError as error:
        raise KvbusError(f"{where}: {error}") from None
    if not (fields.prompt or fields.messages or fields.input):
        raise KvbusError(f"{where} has no prompt; {_FORMS}")
    return body
