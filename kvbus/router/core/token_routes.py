"""What to post to an engine for a prompt's tokens, and how to read its answer. No I/O.

The functions here may run in another process, so they take names and bytes, and their results are compact.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec

from kvbus.plugin import Body, Dialect, Media
from kvbus.router.core.apis import Api
from kvbus.router.core.parsing import U32, Bytes, as_token_ids, parse_json, parse_with_token_ids
from kvbus.router.core.plugin_guards import dialect_of, report_bug


class Tokens(NamedTuple):
    ids: Sequence[int]
    media: Sequence[Media] = ()


class TokenizeCall(NamedTuple):
    path: str
    json: bytes
    possible_rewrites: Collection[str] = ()


def tokenize_call(
    engine: str, api: Api, body: Body | Bytes, model: str, method: str, rewrites: Collection[str]
) -> TokenizeCall | None:
    """What this `method` of the dialect would post for the body, with these `rewrites`. None if it has no route."""
    dialect = dialect_of(engine, api.name)
    parsed = parse_json(body, dict[str, Any]) if isinstance(body, bytes | bytearray) else body
    route = dialect.call(method, api.for_dialect({**(api.single_prompt(parsed) or parsed), "model": model}))
    if route is None:
        return None
    try:
        path, asked = route
        possible = dialect.unguarded.rewrites(asked) if method == "tokenize" else {}
        for name in possible.keys() & rewrites:
            asked = possible[name](asked)
        return TokenizeCall(path, msgspec.json.encode(asked), tuple(possible))
    except Exception as error:
        raise report_bug(f"the {engine} plugin's `Dialect.{method}` or its rewrites", error) from None


def read_tokenized(engine: str, api: Api, answer: Bytes) -> Tokens | None:
    """The tokens in the tokenize route's answer, or None if it has none."""
    dialect = dialect_of(engine, api.name)
    is_default = type(dialect.unguarded).tokens is Dialect.tokens  # another one may need a real list
    try:
        parsed = parse_with_token_ids(answer, "tokens") if is_default else msgspec.json.decode(answer)
    except (ValueError, RecursionError):
        return None
    if is_default and not (isinstance(parsed, dict) and "tokens" in parsed):
        return None
    ids = as_token_ids(dialect.call("tokens", parsed))
    return None if ids is None else Tokens(ids)


def read_rendered(engine: str, api: Api, answer: Bytes) -> Tokens | None:
    """The tokens and media in the render route's answer, or None if it has none."""
    try:
        parsed = parse_with_token_ids(answer, "token_ids")
        if not (found := dialect_of(engine, api.name).call("rendered", parsed)):
            return None
        ids, media = as_token_ids(found[0]), found[1]
        items = [Media(*item) for item in msgspec.convert(media, list[tuple[str, U32]])] if media else []
    except (ValueError, RecursionError):
        return None
    return Tokens(ids, items) if ids and len({item.offset for item in items}) == len(items) else None


def read_token_ids(text: bytes) -> Sequence[int] | None:
    return as_token_ids(parse_json(text, object))
