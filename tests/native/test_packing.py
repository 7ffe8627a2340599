"""Packed hashes and joined removals, against the general decoder's reading of the message as it was sent."""

from array import array

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbus.plugin import Tokens

EDGES = [0, 127, 128, 255, 256, 2**16, 2**32, 2**63 - 1]
UNSIGNED = st.sampled_from([*EDGES, 2**63, 2**64 - 1]) | st.integers(0, 2**64 - 1)
SIGNED = st.sampled_from([*EDGES, -1, -32, -33, -129, -(2**31), -(2**63)]) | st.integers(-(2**63), 2**63 - 1)
ANY_HASH = UNSIGNED | SIGNED | st.binary(max_size=3) | st.none()


def removal(hashes, **more):
    return {"type": "Removed", "hashes": hashes, **more}


@st.composite
def runs_of_events(draw):
    one = draw(st.sampled_from([UNSIGNED, SIGNED, ANY_HASH]))
    more = draw(st.sampled_from([{}, {"medium": "GPU"}, {"medium": "CPU"}, {"group": [1, {"a": None}]}]))
    hashes = draw(st.lists(one, max_size=3) | st.lists(one, min_size=16, max_size=20))
    keys = draw(st.sampled_from([[None] * 20, [None] * 19 + [["salt"]], None]))
    stores = [{"type": "Stored", "hashes": [each]} for each in hashes]
    whole = [{"type": "Stored", "hashes": hashes, "keys": keys}]
    return draw(
        st.sampled_from([[removal([each], **more) for each in hashes], [removal(hashes)], stores, whole])
    )


def packed(message):
    sent = msgspec.msgpack.encode(message)
    raw = Tokens.pack_msgpack(sent, "ids", hashes="hashes", nils="keys", removal="Removed")
    return msgspec.msgpack.decode(raw, ext_hook=lambda code, data: array(chr(code), bytes(data)).tolist())


def meaning(events):
    for event in events:
        if event["type"] == "Removed":
            yield from (event | {"hashes": [each]} for each in event["hashes"])
        else:
            yield event | ({"keys": []} if event.get("keys") == [None] * 20 else {})


@given(st.lists(runs_of_events(), max_size=6))
def test_a_packed_batch_means_what_was_sent(runs):
    events = [event for run in runs for event in run]
    stamp, found, rank = packed([1.5, events, 3])
    assert (stamp, list(meaning(found)), rank) == (1.5, list(meaning(events)), 3)


@pytest.mark.parametrize("count", [2, 15, 16, 70_000])
def test_a_run_of_removals_becomes_one_and_ends_with_its_array(count):
    run = [removal([2**64 - 1 - number], medium="GPU") for number in range(count)]
    joined = removal([2**64 - 1 - number for number in range(count)], medium="GPU")
    assert packed([run, run[0], [*run, None, *run]]) == [[joined], run[0], [joined, None, joined]]


@pytest.mark.parametrize("hashes", [[2**63] * 16, [-1] * 16])
def test_long_arrays_of_hashes_and_of_nil_are_rewritten(hashes):
    sent = msgspec.msgpack.encode({"hashes": hashes, "keys": [None] * 16})
    found = msgspec.msgpack.decode(Tokens.pack_msgpack(sent, "ids", hashes="hashes", nils="keys"))
    assert memoryview(found["hashes"].data).cast(chr(found["hashes"].code)).tolist() == hashes
    assert found["keys"] == []
