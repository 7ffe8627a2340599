"""Reads a request's body, and changes single fields of it without touching the rest. No I/O.

The functions here may run in another process, so their results are small whatever the body's size.
"""

from collections.abc import Collection, Iterator, Sequence
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any, NamedTuple

import msgspec

from kvbus.http.client.exchange import Payload
from kvbus.http.errors import InvalidRequest, UnreadableRequest
from kvbus.plugin import Body
from kvbus.upstream.apis import Api
from kvbus.upstream.parsing import Bytes, parse_json, parse_request
from kvbus.upstream.turns import Turns, read_turns

LARGE_FIELD = 64 << 10  # bytes; a larger field is not kept parsed

_MOST_FIELDS = 1000
_MOST_PARSED = 256 << 10  # bytes of all the fields that are kept parsed
_LONGEST_PART_HEAD = 8 << 10


class PromptFacts(NamedTuple):
    """What can be said of a prompt without an engine."""

    token_ids: Sequence[int] | None = None  # if the client gave them
    is_single: bool = True
    has_media: bool = False
    media_id_field: str | None = None  # as in `Dialect`, if the client has used one
    turns: Turns = Turns()  # only for a body that is too large to keep parsed


def facts_of(api: Api, body: Body, media_id_fields: Collection[str]) -> PromptFacts:
    """`media_id_fields` are the keys to look for in the prompt's parts."""
    used = (
        key for key in media_id_fields for part in api.parts(body) if isinstance(part, dict) and part.get(key)
    )
    return PromptFacts(
        token_ids=api.token_ids(body),
        is_single=api.single_prompt(body) is not None,
        has_media=api.has_media(body),
        media_id_field=next(used, None),
    )


def survey(
    api: Api, raw: Bytes, media_id_fields: Collection[str], stamp_starts: tuple[str, ...]
) -> tuple[PromptFacts, dict[str, slice]]:
    """The facts of a JSON body's prompt, and where in `raw` each field's value is."""
    places, at = {}, 0
    for name, value in split_fields(raw).items():
        # Equal bytes at an earlier place would do just as well. A repeated name is out of order.
        at = found if (found := raw.find(value, at)) >= 0 else raw.find(value)
        places[name] = slice(at, at + len(value))
    if not (api.by_cache or media_id_fields):
        return PromptFacts(), places
    facts = facts_of(api, body := parse_request(raw, dict[str, Any]), media_id_fields)
    has_turns = api.by_cache and not facts.token_ids
    return facts._replace(turns=read_turns(body, stamp_starts)) if has_turns else facts, places


def split_fields(raw: Bytes) -> dict[str, msgspec.Raw]:
    fields = parse_json(raw, dict[str, msgspec.Raw])
    if len(fields) > _MOST_FIELDS or sum(map(len, fields)) > _MOST_PARSED:
        raise InvalidRequest(f"the body has over {_MOST_FIELDS} fields, or very long names for them")
    return fields


def outline(fields: dict[str, msgspec.Raw]) -> dict[str, Any]:
    """The body with its small fields parsed. The others stay as the client's bytes, which are not copied."""
    body: dict[str, Any] = dict(fields)
    room = _MOST_PARSED
    for name in sorted(fields, key=lambda name: len(fields[name])):
        if len(fields[name]) > min(room, LARGE_FIELD):
            break
        room -= len(fields[name])
        body[name] = parse_request(bytes(fields[name]), object)
    return body


def with_fields(fields: dict[str, msgspec.Raw], changed: Body, removed: Collection[str]) -> Payload:
    """A JSON body with some fields set or removed. Every other field keeps the client's own bytes."""
    pieces: list[bytes | memoryview] = []
    for name, value in ({k: v for k, v in fields.items() if k not in removed} | dict(changed)).items():
        text = memoryview(value) if isinstance(value, msgspec.Raw) else msgspec.json.encode(value)
        pieces += (b"," if pieces else b"{") + msgspec.json.encode(name) + b":", text
    return [*pieces, b"}"] if pieces else [b"{}"]


def with_new_fields(raw: Bytes, added: Body) -> Payload:
    """As `with_fields` but quicker, for a body that has some fields and none of these."""
    return [memoryview(raw)[: raw.rindex(b"}")], b"," + msgspec.json.encode(added)[1:]]


def find_form_field(raw: Bytes, content_type: str, name: str) -> slice | None:
    """Where the value of a field is in a multipart form, such as the one that carries an audio file."""
    for head, value in _form_parts(raw, content_type):
        given = BytesHeaderParser().parsebytes(head).get_param("name", "", "Content-Disposition")
        if collapse_rfc2231_value(given) == name:
            return value
    return None


def _form_parts(raw: Bytes, content_type: str) -> Iterator[tuple[bytes, slice]]:
    boundary = (
        BytesHeaderParser().parsebytes(b"Content-Type: " + content_type.encode("latin-1")).get_boundary()
    )
    delimiter = b"\r\n--" + (boundary or "").encode(errors="surrogateescape")
    if not boundary or (at := raw.find(delimiter[2:])) < 0:
        raise UnreadableRequest("the form does not have the boundary that its Content-Type names")
    at += len(delimiter) - 2
    for _ in range(_MOST_FIELDS):
        body_at, stop = raw.find(b"\r\n\r\n", at, at + _LONGEST_PART_HEAD), raw.find(delimiter, at)
        if raw.startswith(b"--", at) or not 0 <= body_at <= stop:
            return
        yield bytes(raw[at:body_at]).lstrip(), slice(min(body_at + 4, stop), stop)
        at = stop + len(delimiter)
