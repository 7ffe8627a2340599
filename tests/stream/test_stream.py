import json
from pathlib import Path

import jsonschema
import msgspec
import pytest

from kvbus.stream import codec, schemas
from kvbus.stream.messages import Goodbye, Update
from support.vllm import A, Vllm, stored

SCHEMAS = Path(__file__).parents[2] / "schemas"


def test_the_schemas_are_current():
    found = {path.name: path.read_text() for path in SCHEMAS.glob("*.schema.json")}
    assert found == schemas.generate(), "run `make generate`"


def test_what_a_bridge_sends_fits_its_schema():
    (payload,) = Vllm(stored([1], A)).pipeline.publisher.greet(1 << 20)
    (message,) = msgspec.to_builtins(msgspec.msgpack.decode(payload))["messages"]
    assert message["count"] == 1
    jsonschema.validate(message, json.loads((SCHEMAS / "heartbeat.schema.json").read_text()))


def test_unknown_fields_and_types_and_broken_messages_are_skipped():
    known = {"type": "goodbye", "worker": "w", "epoch": 1, "sequence": 2}
    uneven = known | {"type": "update", "hashes": b"1234", "marks": b"\x01"}
    messages = [{"type": "novel"}, 5, uneven, known | {"novel": [1]}]
    payload = msgspec.msgpack.encode({"version": 1, "messages": messages, "novel": True})
    assert codec.decode(payload) == [Goodbye("w", 1, 2)]


@pytest.mark.parametrize(
    ("payload", "cause"), [(b"\x93\x01", "not a kvbus"), (b"\x81\xa7version\x02", "version 2")]
)
def test_another_stream_is_named_as_such(payload, cause):
    with pytest.raises(codec.UnreadableError, match=cause):
        codec.decode(payload)


def test_messages_are_packed_in_order_up_to_a_size():
    updates = [Update("w", 1, number, bytes(80), bytes(10)) for number in range(50)]
    payloads = list(codec.encode(updates, 1000))
    assert 5 < len(payloads) < 12
    assert [message for payload in payloads for message in codec.decode(payload)] == updates
