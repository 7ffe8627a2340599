"""Takes engine hints out of a client's request. `Dialect.hints` says what they are. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec

from kvbus.http.errors import InvalidRequest
from kvbus.plugin import Body


def removal_of(hints: Iterable[str], body: Body) -> dict[str, Any]:
    """The top-level fields to set so that the body has none of these hints, with None for a field to remove."""
    changes: dict[str, Any] = {}
    for hint in hints:
        field, _, inner = hint.partition(".")
        if field not in body:
            continue
        if not inner:
            changes[field] = None
            continue
        value = changes.get(field, body[field])
        if isinstance(value, msgspec.Raw):  # it is too large to have been parsed
            raise InvalidRequest(f"`{field}` must be an object, of at most 64 KiB")
        if (kept := _without(value, inner)) != value:
            changes[field] = kept
    return changes


def _without(holder: Any, hint: str) -> Any:
    field, _, inner = hint.partition(".")
    if not isinstance(holder, dict) or field not in holder:
        return holder
    if inner:
        return holder | {field: _without(holder[field], inner)}
    return {name: value for name, value in holder.items() if name != field}
