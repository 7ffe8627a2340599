import ctypes
import json
import random
from array import array
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvbus
from kvbus.base.hashing import CanonicalHash
from kvbus.native import _native
from kvbus.plugin import Tokens
from support.models import prefix_hash

VECTORS = json.loads((Path(__file__).parents[2] / "schemas/hash-vectors.json").read_text())
PATHS = _native.Hasher.paths()


def hashes_on(path, tokens, size, secret="", model="m", adapter=None, salt=None, media=(), **_):
    canonical = CanonicalHash(secret, path)
    state = canonical.first_state(model, adapter, salt)
    marks = canonical.marks(kvbus.Media(**item) for item in media)
    return array("Q", canonical.native.block_hashes(tokens, size, state, marks))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["about"])
def test_the_hash_gives_the_specifications_vectors(vector, path):
    canonical = CanonicalHash(vector["secret"], path)
    assert canonical.fingerprint == vector["fingerprint"]
    assert (
        f"{canonical.first_state(vector['model'], vector['adapter'], vector['salt']):016x}"
        == vector["first_state"]
    )
    for length, expected in vector["hash_at_length"].items():
        assert f"{hashes_on(path, size=int(length), **vector)[0]:016x}" == expected
        assert f"{hashes_on(path, size=1, **vector)[int(length) - 1]:016x}" == expected


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("size", [31, 32, 33, 35, 255, 256, 257, 1056])
def test_every_path_agrees_with_the_definition(path, size):
    rng = random.Random(size)
    tokens = [rng.choice([2**32 - 1, rng.randrange(2**32)]) for _ in range(2 * size + 3)]
    media = [{"id": "x", "offset": size - 1}, {"id": "y", "offset": size + 5}]
    expected = [
        prefix_hash(tokens[:n], "m", media=[("x", size - 1), ("y", size + 5)]) for n in (size, 2 * size)
    ]
    assert list(hashes_on(path, tokens, size, media=media)) == expected


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda t: range(len(t)),
        lambda t: array("I", t),
        lambda t: array("q", t),
        lambda t: list(np.array(t)),
        lambda t: (ctypes.c_int32 * len(t))(*t),
        lambda t: np.repeat(np.array(t, np.int32), 2)[::2],
        lambda t: np.array(t[::-1], np.int64)[::-1],
        *(
            lambda t, kind=kind: np.array(t, kind)
            for kind in ("u1", "i1", "i2", "u2", "i4", "u8", ">i4", ">u8")
        ),
    ],
)
def test_any_integer_buffer_reads_like_a_list(convert):
    tokens = list(range(100))
    assert kvbus.block_hashes(convert(tokens), 8, model="m") == kvbus.block_hashes(tokens, 8, model="m")


@pytest.mark.parametrize(
    "tokens",
    [
        [1, -1],
        [1, 2**32],
        [2**70],
        *(np.array([1, -1], kind) for kind in ("i1", "i4", "i8")),
        np.array([2**32]),
    ],
)
def test_a_token_outside_32_bits_is_refused(tokens):
    with pytest.raises(ValueError, match="outside 0 to 4294967295"):
        kvbus.block_hashes(tokens, 16, model="m")


@pytest.mark.parametrize(
    "tokens", ["text", b"text", None, [1.0], [[1]], {1, 2}, np.ones(4), np.ones((2, 2), int)]
)
def test_what_is_not_tokens_is_refused(tokens):
    with pytest.raises(TypeError, match="list or buffer of integers"):
        kvbus.block_hashes(tokens, 1, model="m")


@given(st.lists(st.one_of(*(st.integers(0, 2**bits - 1) for bits in (7, 8, 16, 32, 63))), max_size=40))
def test_tokens_are_read_from_msgpack(tokens):
    assert Tokens.from_msgpack(msgspec.msgpack.encode(tokens)).tolist() == tokens
    assert Tokens(tokens).slice(2, 9).tolist() == tokens[2:9]
    if len(tokens) > 1:
        paired = Tokens.from_msgpack(
            msgspec.msgpack.encode([tokens[i : i + 2] for i in range(len(tokens) - 1)])
        )
        assert (paired.paired, paired.tolist()) == (True, tokens)


@pytest.mark.parametrize(
    "value", [None, [-1], [-200], [1.5], ["x"], [2**63], [[1, 2], [3, 4]], [[1]], [[1, 2], 3]]
)
def test_bad_tokens_on_the_wire_are_refused(value):
    with pytest.raises(ValueError, match="token"):
        Tokens.from_msgpack(msgspec.msgpack.encode(value))


def test_a_cut_token_list_is_refused():
    whole = msgspec.msgpack.encode([70000, 300, 5] * 8)
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="token"):
            Tokens.from_msgpack(whole[:length])


VALUES = st.recursive(
    st.one_of(
        st.none(), st.integers(-(2**63), 2**64 - 1), st.floats(allow_nan=False), st.text(), st.just("ids")
    ),
    lambda inner: st.one_of(
        st.lists(inner), st.dictionaries(st.sampled_from(["ids", "a", '"ids":[1]']), inner)
    ),
    max_leaves=10,
)
IDS = st.lists(st.one_of(*(st.integers(0, 2**bits - 1) for bits in (3, 8, 16, 17, 24, 32))), max_size=40)


@given(VALUES, st.binary(), IDS, st.sampled_from([[], [2**40], [-1], [None]]), VALUES)
def test_packing_changes_only_the_form_of_token_arrays(before, blob, ids, odd, after):
    message = [before, blob, msgspec.msgpack.Ext(1, blob), {"ids": ids + odd, "z": after}]

    def unpack(code, data):
        return array("I", bytes(data)).tolist() if code != 1 else msgspec.msgpack.Ext(1, bytes(data))

    packed = Tokens.pack_msgpack(msgspec.msgpack.encode(message), "ids")
    assert msgspec.msgpack.decode(packed, ext_hook=unpack) == message
    raw = msgspec.msgpack.decode(packed, type=tuple[object, object, object, dict[str, msgspec.Raw]])[3]["ids"]
    assert (bytes(raw)[0] == 0xC9) == (len(ids) >= 16 and not odd)
    assert odd or Tokens.from_msgpack(raw).tolist() == ids


@given(VALUES, IDS.filter(len), st.sampled_from([None, 1]), st.sampled_from([(",", ":"), (", ", " : ")]))
def test_tokens_are_lifted_from_the_top_of_a_json_object(other, ids, indent, separators):
    text = json.dumps({"a": [other], "ids": ids, "z": [other]}, indent=indent, separators=separators).encode()
    packed, start, stop = _native.lift_json(text, "ids")
    assert array("I", packed).tolist() == ids
    assert json.loads(text[:start] + text[stop:]) == {"a": [other], "ids": [], "z": [other]}


@pytest.mark.parametrize(
    "items",
    ["]", "1,]", "01]", "-1]", "1.0]", "1e3]", "4294967296]", "1 2]", "1", '1],"ids":[2]', "1/2]", "1:2]"],
)
@pytest.mark.parametrize("tail", ["", "}          "])
def test_what_is_not_plainly_tokens_is_left_to_the_decoder(items, tail):
    assert _native.lift_json(f'{{"ids":[{items}{tail}'.encode(), "ids") == (b"", 0, 0)
