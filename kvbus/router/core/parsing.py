"""Reads the JSON that clients and engines send."""

from codecs import BOM_UTF8
from typing import Annotated, Any, TypeVar

import msgspec

from kvbus.router.core.errors import InvalidRequest, UnreadableRequest

U32 = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
Shape = TypeVar("Shape")


def parse_json(body: bytes, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(body.removeprefix(BOM_UTF8), type=shape)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{error!s:.300}; see /openapi.json") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableRequest(f"the body is not JSON in UTF-8 ({error!s:.100})") from None


def as_token_ids(value: Any) -> list[int] | None:
    """The value if it is a list of token ids, and otherwise None."""
    try:
        return msgspec.convert(value, list[U32])
    except msgspec.ValidationError:
        return None
