"""What to post to an engine for a prompt's tokens, and how to read its answer. No I/O.

The functions here may run in another process, so they take names and bytes, and their results are compact.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from kvbus.plugin import Body, Media
from kvbus.plugin.dialect import ApiBody
from kvbus.upstream.apis import Api
from kvbus.upstream.parsing import U32, Bytes, as_token_ids, parse_json, parse_with_token_ids
from kvbus.upstream.plugin_calls import PluginFailed, dialect_of, has_own_tokens_method, report_bug
from kvbus.upstream.tokenizer.long_prompts import Trust
from kvbus.upstream.tokenizer.rewrites import RewritesGuess
from kvbus.upstream.tokenizer.start_tokens import StartTokensGuess

Guess: TypeAlias = RewritesGuess | StartTokensGuess | Trust

Origin: TypeAlias = Literal["engine", "tokenized_chat", "imitated"]
"""How sure it is that a prompt's tokens are the engine's.

"engine" is ids that the client gave, a rendered request or a tokenized text. A chat that the engine's tokenize route
has put through its template is nearly as sure. Anything that kvbus converted, made or remembered is "imitated".
"""


class Tokens(NamedTuple):
    """A prompt as an engine will have it.

    Attributes:
        guesses: What was assumed of the engine in making it. A response's `prompt_tokens` shows if that was right.
    """

    ids: Sequence[int]
    media: Sequence[Media] = ()
    guesses: tuple[Guess, ...] = ()
    origin: Origin = "imitated"


class TokenizeCall(NamedTuple):
    path: str
    json: bytes
    possible_rewrites: Collection[str] = ()


def tokenize_call(
    engine: str, api: Api, body: Body | Bytes, model: str, release: str, rewrites: Collection[str]
) -> TokenizeCall | None:
    """What to post for the body's tokens, with these `rewrites`. None if the engine has no route for it."""
    dialect = dialect_of(engine, api.name)
    if (route := dialect.tokenize(_single_prompt(api, body, model, release))) is None:
        return None
    try:
        path, asked = route
        possible = dialect.rewrites(asked)
        for name, rewrite in possible.items():
            if name in rewrites:
                asked = rewrite(asked)
        return TokenizeCall(path, msgspec.json.encode(asked), tuple(possible))
    except PluginFailed:
        raise
    except Exception as error:
        raise report_bug(f"the {engine} plugin's `Dialect.tokenize` or its rewrites", error) from None


def start_tokens_call(
    engine: str, api: Api, body: Body | Bytes, model: str, release: str
) -> TokenizeCall | None:
    """What to post for the tokens that the engine may put before the body's. None if it puts none there."""
    if (
        route := dialect_of(engine, api.name).start_tokens(_single_prompt(api, body, model, release))
    ) is None:
        return None
    try:
        path, asked = route
        return TokenizeCall(path, msgspec.json.encode(asked))
    except Exception as error:
        raise report_bug(f"the {engine} plugin's `Dialect.start_tokens`", error) from None


def _single_prompt(api: Api, body: Body | Bytes, model: str, release: str) -> ApiBody:
    parsed = parse_json(body, dict[str, Any]) if isinstance(body, bytes | bytearray) else body
    return ApiBody(api.name, {**(api.single_prompt(parsed) or parsed), "model": model}, release)


def read_tokenized(engine: str, api: Api, answer: Bytes) -> Tokens | None:
    """The tokens in the tokenize route's answer, or None if it has none."""
    dialect = dialect_of(engine, api.name)
    is_default = not has_own_tokens_method(engine)  # another one may need a real list
    try:
        parsed = parse_with_token_ids(answer, "tokens") if is_default else msgspec.json.decode(answer)
    except (ValueError, RecursionError):
        return None
    if is_default and not (isinstance(parsed, dict) and "tokens" in parsed):
        return None
    ids = as_token_ids(dialect.tokens(parsed))
    return None if ids is None else Tokens(ids)


def read_rendered(engine: str, api: Api, answer: Bytes) -> Tokens | None:
    """The tokens and media in the render route's answer, or None if it has none."""
    try:
        parsed = parse_with_token_ids(answer, "token_ids")
        if not (found := dialect_of(engine, api.name).rendered(parsed)):
            return None
        ids, media = as_token_ids(found[0]), found[1]
        items = [Media(*item) for item in msgspec.convert(media, list[tuple[str, U32]])] if media else []
    except (ValueError, RecursionError):
        return None
    return Tokens(ids, items) if ids and len({item.offset for item in items}) == len(items) else None


def read_token_ids(text: bytes) -> Sequence[int] | None:
    return as_token_ids(parse_json(text, object))
