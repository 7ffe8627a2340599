"""Adapters, salts and images keep equal tokens apart."""

import pytest

from kvbus import Media
from support.vllm import END, A, B, Vllm, stored

SCOPES = [
    ({}, {}, {}),
    ({"adapter": "X"}, {"lora_name": "X", "extra_keys": [["X"]]}, {"lora_name": "X", "extra_keys": [["X"]]}),
    ({"salt": "S"}, {"extra_keys": [["S"]]}, {}),
    ({"adapter": "S"}, {"lora_name": "S", "extra_keys": [["S"]]}, {"lora_name": "S", "extra_keys": [["S"]]}),
    ({"adapter": "S", "salt": "S"}, {"lora_name": "S", "extra_keys": [["S", "S"]]}, {"lora_name": "S"}),
]


@pytest.mark.parametrize(("scope", "first", "later"), SCOPES)
def test_scopes_never_match_one_another_and_a_salt_covers_later_stores(scope, first, later):
    rig = Vllm(stored([1], A, **first), stored([2], B, parent=1, **later))
    assert [rig.match(A + B + END, **other) for other, _, _ in SCOPES] == [
        32 * (s == scope) for s, _, _ in SCOPES
    ]


def test_equal_native_hashes_do_not_join_scopes():
    rig = Vllm(stored([1], A, extra_keys=[["S"]]), stored([1, 2], A + B, lora_name="S"))
    assert [rig.match(A + B + END, **scope) for scope in ({"salt": "S"}, {"adapter": "S"}, {})] == [16, 32, 0]


def test_images_with_the_same_placeholders_match_only_themselves():
    prompt = A + B + [9] * 32
    rig = Vllm(stored([1, 2, 3, 4], prompt, extra_keys=[None, None, [["cat", 0]], [["cat", -16]]]))
    media = ([Media("cat", 32)], [Media("dog", 32)], [Media("cat", 33)], [])
    assert [rig.match(prompt + END, media=items) for items in media] == [64, 32, 32, 32]
