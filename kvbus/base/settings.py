"""Reads settings files and converts them to structs, with errors that name the key and the remedy."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_text

Settings = TypeVar("Settings", bound=msgspec.Struct)


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise KvbusError(f'{path}: is not valid TOML: {error}. Write settings as key = "text"') from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for an unknown word: the closest known one, or else the list of them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean `{close[0]}`?"
    return f"use one of: {', '.join(choices)}" if choices else "remove it"


def convert(table: Mapping[str, Any], kind: type[Settings], where: str) -> Settings:
    """Build `kind` from a table. Keys may be in any letter case. `where` begins each KvbusError."""
    known = {field.encode_name for field in msgspec.structs.fields(kind)}
    values: dict[str, Any] = {}
    for as_typed, value in table.items():
        key = as_typed.lower()
        if key not in known:
            raise KvbusError(f"{where}: unknown key `{as_typed}`; {suggest(key, known)}")
        if key in values:
            raise KvbusError(f"{where}: `{key}` is given twice; keep one")
        values[key] = value
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise KvbusError(f"{where}: {_in_plain_words(str(error), kind)}") from None


def _in_plain_words(message: str, kind: type[msgspec.Struct]) -> str:
    """Reword msgspec's error in the terms of a TOML file."""
    if missing := re.fullmatch(r"Object missing required field (`.+`)", message):
        return f"{missing[1]} is missing; add it"
    problem, _, path = message.partition(" - at `$.")
    if not path:
        return message
    key = path.removesuffix("`")
    if problem.startswith("Invalid enum value"):
        schema = msgspec.json.schema(kind)["$defs"][kind.__name__]["properties"].get(key, {})
        choices = [
            str(choice) for option in schema.get("anyOf", [schema]) for choice in option.get("enum", ())
        ]
        return f"`{key}` has an unknown value; use one of: {', '.join(choices)}"
    for theirs, ours in {" | null": "", "object": "table", "array": "list"}.items():
        problem = problem.replace(theirs, ours)
    return f"`{key}`: {problem[0].lower()}{problem[1:]}; correct its value"
