"""Reads the JSON that clients and engines send."""

from array import array
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from kvbus.http.errors import InvalidRequest, UnreadableRequest
from kvbus.native import _native

U32 = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
Shape = TypeVar("Shape")
Bytes: TypeAlias = bytes | bytearray

_DEEPEST = 200
TOO_DEEP = (
    f"the body is not JSON that can be read, as it is nested too deeply; keep it within {_DEEPEST} levels"
)


def without_bom(body: Bytes) -> Bytes:
    return body[len(BOM_UTF8) :] if body.startswith(BOM_UTF8) else body


def parse_json(body: Bytes, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(without_bom(body), type=shape)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{error!s:.300}; see /openapi.json") from None
    except RecursionError:
        raise UnreadableRequest(TOO_DEEP) from None
    except ValueError as error:
        raise UnreadableRequest(f"the body is not JSON in UTF-8 ({error!s:.100})") from None


def parse_request(body: Bytes, shape: type[Shape]) -> Shape:
    """As `parse_json`, for what plugins and templates will walk by recursion."""
    parsed = parse_json(body, shape)
    if body.count(b"{") + body.count(b"[") > _DEEPEST:
        level: list[Any] = [[parsed]]
        for _ in range(_DEEPEST + 1):
            items = (each.values() if type(each) is dict else each for each in level)
            if not (level := [item for some in items for item in some if type(item) in (dict, list)]):
                return parsed
        raise UnreadableRequest(TOO_DEEP)
    return parsed


def parsed_size(text: Bytes) -> int:
    """About the most bytes that this JSON takes as Python's objects."""
    return len(text) + 64 * text.count(b",") + 80 * text.count(b"[") + 200 * text.count(b"{")


def as_token_ids(value: Any) -> Sequence[int] | None:
    """The value, packed, if it is a list of token ids. Otherwise None."""
    if isinstance(value, array):
        return value
    try:
        return array("I", msgspec.convert(value, list[U32]))
    except msgspec.ValidationError:
        return None


def parse_with_token_ids(text: Bytes, key: str) -> Any:
    """Parse JSON that is mostly the token ids under `key`. They come as an array, not as Python integers."""
    packed, start, stop = _native.lift_json(text, key)
    value = msgspec.json.decode(text[:start] + text[stop:] if stop else text)
    if stop and isinstance(value, dict) and value.get(key) == []:
        value[key] = array("I", packed)
    return value
