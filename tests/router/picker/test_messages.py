"""The picker's messages, beside bytes that the classes generated from Envoy's own protos gave."""

import pytest

from kvbus.http.server.messages import Response
from kvbus.router.picker import reading, replies
from kvbus.router.picker.addresses import Endpoint
from kvbus.router.picker.messages import BodyMode, ProcessingRequest


def test_envoys_request_is_read():
    message = ProcessingRequest.FromString(
        b"\x12\x14\n\x10\n\x06\n\x01a\x1a\x01b\n\x06\n\x01c\x12\x01d\x18\x01BS\nQ\n\x14envoy.lb.subset_hint\x129\n7\n%"
        b"x-gateway-destination-endpoint-subset\x12\x0e2\x0c\n\n\x1a\x0810.0.0.1P\x01Z\x04\x08\x02\x10\x01"
    )
    assert dict(reading.headers_of(message.request_headers)) == {"a": "b", "c": "d"}
    assert message.request_headers.end_of_stream
    assert Endpoint("10.0.0.1", 80) in reading.subset_of(message)
    modes = reading.modes_of(message)
    assert modes == (BodyMode.BUFFERED, BodyMode.STREAMED)
    with pytest.raises(reading.WrongSetup, match="observability_mode"):
        reading.check_setup(message, modes)


def test_a_gateway_that_names_no_modes_is_taken_to_use_full_duplex():
    assert reading.modes_of(ProcessingRequest()) == (BodyMode.FULL_DUPLEX_STREAMED,) * 2


def test_replies_are_as_envoy_would_write_them():
    pick = replies.Pick("10.0.0.1:80", {}, ["a"], [b"{", b"}"], is_body_changed=True)
    assert replies.picked_buffered(pick).SerializeToString() == (
        b"\x1aB\n@\x126\n1\n-\n\x1ex-gateway-destination-endpoint\x1a\x0b10.0.0.1:80\x18\x02\x12\x01a\x1a\x04\n\x02{}"
        b"(\x01BA\n?\n\x08envoy.lb\x123*1\n/\n\x1ex-gateway-destination-endpoint\x12\r\x1a\x0b10.0.0.1:80"
    )
    [piece] = replies.streamed("response_body", [b"hi"], last=True)
    assert piece.SerializeToString() == b'"\x0c\n\n\x1a\x08\x1a\x06\n\x02hi\x10\x01'
    refusal = replies.immediate(Response(429, b"no", {"a": "b"})).SerializeToString()
    assert refusal == b":\x17\n\x03\x08\xad\x03\x12\x0c\n\n\n\x06\n\x01a\x1a\x01b\x18\x02\x1a\x02no"
