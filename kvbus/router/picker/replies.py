"""Builds the picker's replies to a gateway. No I/O."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kvbus.http.client.exchange import Payload
from kvbus.http.server.messages import Response
from kvbus.router.picker.messages import OVERWRITE_IF_EXISTS_OR_ADD, Message, ProcessingResponse
from kvbus.router.picker.reading import DESTINATION, LB_NAMESPACE

_PIECE = 62_000  # bytes of a body in one message, since some gateways take no message of over 64 KiB


class Pick(NamedTuple):
    """Where a request goes, and how it changes on the way."""

    destination: str
    headers: Mapping[str, str]  # to set
    removed: Iterable[str]  # the names of headers
    body: Payload
    is_body_changed: bool


def unchanged(part: str) -> Message:
    """Let this part, such as "response_headers", go on as it is."""
    reply = ProcessingResponse()
    getattr(reply, part).SetInParent()
    return reply


def with_headers(part: str, headers: Mapping[str, str], removed: Iterable[str] = ()) -> Message:
    reply = unchanged(part)
    _mutate(getattr(reply, part).response.header_mutation, headers, removed)
    return reply


def picked(part: str, pick: Pick) -> Message:
    """Some gateways read the destination from the header, and others from the metadata."""
    reply = with_headers(part, {**pick.headers, DESTINATION: pick.destination}, pick.removed)
    getattr(reply, part).response.clear_route_cache = True
    namespace = reply.dynamic_metadata.fields.add(key=LB_NAMESPACE).value.struct_value
    namespace.fields.add(key=DESTINATION).value.string_value = pick.destination.encode()
    return reply


def picked_buffered(pick: Pick) -> Message:
    """The gateway has held the headers back with the body, so the reply to the body can change both."""
    reply = picked("request_body", pick)
    if pick.is_body_changed:
        reply.request_body.response.body_mutation.body = b"".join(pick.body)
    return reply


def picked_duplex(pick: Pick, *, has_trailers: bool) -> Iterator[Message]:
    """In full duplex the gateway keeps no copy of the body, so all of it has to be sent back."""
    yield picked("request_headers", pick)
    if any(pick.body) or not has_trailers:
        yield from streamed("request_body", pick.body, last=not has_trailers)
    if has_trailers:
        yield unchanged("request_trailers")


def streamed(part: str, body: Payload, *, last: bool) -> Iterator[Message]:
    """These bytes of a full-duplex body, in at least one message."""
    views = [memoryview(each) for each in body]
    pieces = [view[at : at + _PIECE] for view in views for at in range(0, len(view), _PIECE)]
    for piece in pieces[:-1]:
        yield _piece(part, bytes(piece), last=False)
    yield _piece(part, bytes(pieces[-1]) if pieces else b"", last=last)


def _piece(part: str, data: bytes, *, last: bool) -> Message:
    reply = ProcessingResponse()
    piece = getattr(reply, part).response.body_mutation.streamed_response
    piece.body, piece.end_of_stream = data, last
    return reply


def replaced(part: str, data: bytes) -> Message:
    """Send this in place of a piece of the body, outside full duplex."""
    reply = ProcessingResponse()
    getattr(reply, part).response.body_mutation.body = data
    return reply


def immediate(response: Response) -> Message:
    """Have the gateway give the client this response, and send the request nowhere."""
    reply = ProcessingResponse()
    answer = reply.immediate_response
    answer.status.code, answer.body = response.status, bytes(response.body)
    _mutate(answer.headers, response.headers, ())
    return reply


def _mutate(mutation: Message, headers: Mapping[str, str], removed: Iterable[str]) -> None:
    for name, value in headers.items():
        header = mutation.set_headers.add(append_action=OVERWRITE_IF_EXISTS_OR_ADD).header
        header.key, header.raw_value = name.lower().encode(), value.encode("latin-1", "replace")
    mutation.remove_headers.extend(name.encode("latin-1") for name in removed)
