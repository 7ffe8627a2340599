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


def without_bom(body: Bytes) -> Bytes:
    return body[len(BOM_UTF8) :] if body.startswith(BOM_UTF8) else body


def parse_json(body: Bytes, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(without_bom(body), type=shape)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{error!s:.300}; see /openapi.json") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableRequest(f"the body is not JSON in UTF-8 ({error!s:.100})") from None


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
