"""Reads what a gateway says: headers, body modes, the subset hint, and who served. No I/O."""

import re
from typing import NamedTuple

from multidict import CIMultiDict

from kvbus.http.errors import RequestError, UnreadableRequest
from kvbus.router.picker.addresses import Endpoint, Subset, parse_endpoint
from kvbus.router.picker.messages import BodyMode, Message

DESTINATION, LB_NAMESPACE = "x-gateway-destination-endpoint", "envoy.lb"

_LINE_BREAK = re.compile(r"[\r\n\0]")


class WrongSetup(RequestError):
    """The gateway calls the picker in a way in which no request can be routed."""


class Modes(NamedTuple):
    """How the gateway sends bodies."""

    request: int
    response: int


def modes_of(first: Message) -> Modes:
    """A gateway that does not say is taken to use full duplex, as the endpoint picker protocol requires."""
    if not first.HasField("protocol_config"):
        return Modes(BodyMode.FULL_DUPLEX_STREAMED, BodyMode.FULL_DUPLEX_STREAMED)
    return Modes(first.protocol_config.request_body_mode, first.protocol_config.response_body_mode)


def check_setup(first: Message, modes: Modes) -> None:
    """Raise WrongSetup unless the picker will see a whole request before the gateway sends it on."""
    if not first.HasField("request_headers"):
        raise WrongSetup("the gateway does not send the request's headers; set `request_header_mode: SEND`")
    if first.observability_mode:
        raise WrongSetup("the gateway ignores the picker's replies; turn its `observability_mode` off")
    if modes.request not in (BodyMode.FULL_DUPLEX_STREAMED, BodyMode.BUFFERED):
        name = next((mode.name for mode in BodyMode if mode == modes.request), "unknown")
        raise WrongSetup(
            f"the gateway's `request_body_mode` is {name}, so it would route a request before the picker has "
            "read the prompt; set it to FULL_DUPLEX_STREAMED or BUFFERED"
        )
    if modes.response > BodyMode.FULL_DUPLEX_STREAMED:
        raise WrongSetup(
            "the gateway's `response_body_mode` is not one for HTTP; set it to NONE or FULL_DUPLEX_STREAMED"
        )


def headers_of(part: Message) -> CIMultiDict[str]:
    """The headers, including those like `:path`. Older gateways put their values in `value`."""
    return CIMultiDict(
        [
            (each.key.decode("latin-1"), (each.raw_value or each.value).decode("latin-1"))
            for each in part.headers.headers
        ]
    )


def check_headers(headers: CIMultiDict[str]) -> None:
    """They are written into the picker's own requests to engines, where a line break would start another."""
    if _LINE_BREAK.search("".join([*headers.keys(), *headers.values()])):
        raise UnreadableRequest("a header has a line break in it; send valid HTTP")


def subset_of(message: Message) -> Subset | None:
    """The endpoints to which the gateway limits the choice, or None if it does not."""
    value = _metadata(message, f"{LB_NAMESPACE}.subset_hint", f"{DESTINATION}-subset")
    if value is None:
        return None
    items = value.list_value.values if value.HasField("list_value") else [value]
    return Subset(text for item in items for text in item.string_value.decode("latin-1").split(","))


def served_by(message: Message) -> Endpoint | None:
    """The endpoint that the response came from, if the gateway says."""
    value = _metadata(message, LB_NAMESPACE, f"{DESTINATION}-served")
    return None if value is None else parse_endpoint(value.string_value.decode("latin-1"))


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    for entry in message.metadata_context.filter_metadata:
        if entry.key == namespace:
            return next((field.value for field in entry.value.fields if field.key == key), None)
    return None
