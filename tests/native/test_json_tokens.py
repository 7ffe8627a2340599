"""Tokens read from JSON, against the standard library's reading."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbus.plugin import Tokens

_values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('id"\\{}[],: é'),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "x"]), inner),
    max_leaves=4,
)
_others = st.dictionaries(st.sampled_from(["type", "i", "id2", '"id']), _values, max_size=2)
_objects = st.builds(lambda a, token, b: a | {"id": token} | b, _others, st.integers(0, 2**63 - 1), _others)


@given(st.lists(st.lists(_objects, max_size=5), max_size=3), st.sampled_from([None, 0, 2]))
def test_any_layout_reads_as_json_does(arrays, indent):
    tokens, counts = Tokens.from_json([json.dumps(array, indent=indent).encode() for array in arrays], "id")
    assert tokens.tolist() == [item["id"] for array in arrays for item in array]
    assert counts == [len(array) for array in arrays]


@pytest.mark.parametrize("bad", ["-1", "1.5", "1e3", '"7"', "null", "[1]", str(2**63), str(2**64 + 5)])
@pytest.mark.parametrize("before", [0, 3])
def test_what_is_not_a_token_is_refused(bad, before):
    text = "[" + '{"id":1,"x":0},' * before + f'{{"id":{bad},"x":0}}]'
    with pytest.raises(ValueError, match="a token"):
        Tokens.from_json([text.encode()], "id")


def test_text_that_is_cut_short_or_of_another_shape_is_refused():
    whole = b'[{"a":"\\"","id":12,"b":[{}]},{"a":"\\"","id":3,"b":[{}]}]'
    for text in [b"[1]", b"null", b'[{"x":1}]', b'[{"x":]', *(whole[:n] for n in range(len(whole)))]:
        with pytest.raises(ValueError, match="token"):
            Tokens.from_json([text], "id")


@given(st.lists(st.sampled_from([*'[]{},:"\\ 1', '"id":', '{"id":1}'])))
def test_any_text_gives_tokens_or_a_refusal(pieces):
    with suppress(ValueError):
        tokens, [count] = Tokens.from_json([("[" + "".join(pieces)).encode()], "id")
        assert len(tokens) == count <= len(pieces)
