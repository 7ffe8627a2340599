"""Kinds of fault that users of other routers have met. Kind 4 is in tests/bridge/test_daemon.py."""

import itertools

import pytest

from kvbus import Media
from support.rig import MODEL
from support.vllm import CLEARED, END, A, B, C, Vllm, batch, removed, stored

FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 33}


def test_kind_3_a_clear_empties_one_rank_with_its_counts_and_names():
    rig = Vllm(stored([1], A), stored([1], A))
    rig.send(stored([1], A), rank=1, sequence=0)
    Vllm(stored([1], A), name="other", pipeline=rig.pipeline)
    rig.send(CLEARED, rank=0, sequence=1)
    assert rig.view.match(A + END, MODEL) == {"w/1": 16, "other": 16}
    assert rig.view.workers()["w/0"].counters["names"] == 0
    rig.send(stored([1], A), removed(1), rank=0)
    assert "w/0" not in rig.view.match(A + END, MODEL)


def test_kind_6_an_unknown_parent_is_no_root_and_its_chain_waits():
    rig = Vllm(stored([3], C, parent=2))
    assert (rig.match(C + END), rig.status.counters["orphans"], rig.status.accuracy) == (0, 1, "at_least")
    rig.send(stored([1, 2], A + B, extra_keys=[["s"], None]))
    assert (rig.match(A + B + C + END, salt="s"), rig.match(A + B + C + END)) == (48, 0)
    assert rig.status.accuracy == "exact"


def test_kind_7_copies_are_counted_and_a_repeated_batch_is_not():
    rig = Vllm(stored([1, 2], A + B))
    second_copy = batch(stored([2], B, parent=1))
    rig.publish(second_copy, 1)
    rig.publish(second_copy, 1)
    rig.send(removed(2), removed(99))
    assert rig.match(A + B + END) == 32
    rig.send(removed(2))
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "exact")


def test_kind_7_full_report_mode_uses_sets():
    rig = Vllm(stored([1, 2], A + B), stored([1, 2], A + B), removed(2), count_copies=False)
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "at_least")


@pytest.mark.parametrize(
    "hashes", [[1, 2], [2**64 - 1, 2**63], [-1, -(2**63)], [b"\x01" + bytes(31), b"\x02" + bytes(31)]]
)
@pytest.mark.parametrize("form", ["map", "longer map", *range(5, 16)])
def test_kind_8_every_form_of_a_store_decodes(form, hashes):
    if isinstance(form, int):
        tail = [None, "GPU", None, [None, None], 0, "full_attention", None, "LOCAL", {"new": 1}, 5]
        store, removal = ["BlockStored", hashes, None, A + B, 16, *tail][:form], ["BlockRemoved", hashes[1:]]
    else:
        store = stored(hashes, A + B, **({"novel": [1, {}]} if form == "longer map" else {}))
        removal = removed(hashes[1], novel=1)
    rig = Vllm({"type": "Novel"}, store, ["Novel", 1])
    assert (rig.match(A + B + END), rig.status.counters["skipped"]) == (32, 2)
    rig.send(removal)
    assert rig.match(A + B + END) == 16


def test_kind_8_signed_and_unsigned_are_one_hash_and_position_7_is_the_adapter():
    rig = Vllm(["BlockStored", [-1, -2], None, A + B, 16, 1, "GPU", "sql"], removed(2**64 - 2))
    assert (rig.match(A + B + END, adapter="sql"), rig.match(A + B + END, salt="sql")) == (16, 0)


def test_kind_8_token_pairs_decode_as_lookahead():
    rig = Vllm(stored([1], list(itertools.pairwise(A + B[:1]))))
    assert (rig.match(A + B), rig.match(A + C)) == (16, 0)


@pytest.mark.parametrize(
    "bad",
    [
        stored([5], C, parent=5),
        stored([5], C, parent=5, group_idx=1),
        stored([5, 5], C + C),
        stored(None, C),
        stored([5], None),
        stored([None], C),
        stored([5], C, block_size=None),
        stored([5], C, block_size=-16),
        stored([5], C, block_size=2**63),
        stored([5], C, group_idx=-1),
        stored([5], C[:9]),
        stored([5], [-1] * 16),
        stored([5], C, extra_keys=[["s"], None]),
        stored([5], C, extra_keys=["s"]),
        {"type": "BlockStored", "block_hashes": [5], "token_ids": C, "block_size": 16},
        ["BlockStored", [5]],
    ],
)
def test_kind_9_a_bad_store_is_counted_and_the_rest_of_its_batch_applies(bad):
    rig = Vllm(stored([1], A), bad, stored([2], B, parent=1))
    assert (rig.match(A + B + END), rig.match(C + END), rig.status.counters["skipped"]) == (32, 0, 1)


@pytest.mark.parametrize(
    "frames",
    [
        [b"", (1).to_bytes(8), batch(removed(2))[:-3]],
        [b"", (1).to_bytes(8), b""],
        [b"", (1).to_bytes(8), b"\x91" * 100_000],
        [b"", (1).to_bytes(8), batch({"type": "BlockRemoved", "block_hashes": None})],
        [b"", (1).to_bytes(8), batch(None)],
        [b"", (5).to_bytes(8), batch()],
        [b"", b"1", batch(removed(2))],
        [(1).to_bytes(8), batch(removed(2))],
    ],
    ids=range(8),
)
def test_kind_9_what_cannot_be_decoded_is_a_loss_for_that_worker_alone(frames):
    rig = Vllm(stored([1, 2], A + B))
    Vllm(stored([1, 2], A + B), name="other", pipeline=rig.pipeline)
    rig.feed.on_frames(frames, 0)
    assert rig.status.accuracy == "at_least"
    assert rig.view.match(A + B + END, MODEL) == {"other": 32}
    rig.send(stored([3], C, parent=1), sequence=6)
    assert (rig.match(A + C + END), rig.match(A + B + END)) == (32, 16)
    rig.send(CLEARED)
    assert rig.status.accuracy == "exact"


SCOPES = [
    ({}, {}, {}),
    ({"adapter": "X"}, {"lora_name": "X", "extra_keys": [["X"]]}, {"lora_name": "X", "extra_keys": [["X"]]}),
    ({"salt": "S"}, {"extra_keys": [["S"]]}, {}),
    ({"adapter": "S"}, {"lora_name": "S", "extra_keys": [["S"]]}, {"lora_name": "S", "extra_keys": [["S"]]}),
    ({"adapter": "S", "salt": "S"}, {"lora_name": "S", "extra_keys": [["S", "S"]]}, {"lora_name": "S"}),
]


@pytest.mark.parametrize(("scope", "first", "later"), SCOPES)
def test_kind_10_scopes_never_match_one_another_and_a_salt_covers_later_stores(scope, first, later):
    rig = Vllm(stored([1], A, **first), stored([2], B, parent=1, **later))
    assert [rig.match(A + B + END, **other) for other, _, _ in SCOPES] == [
        32 * (s == scope) for s, _, _ in SCOPES
    ]


def test_kind_10_equal_native_hashes_do_not_join_scopes():
    rig = Vllm(stored([1], A, extra_keys=[["S"]]), stored([1, 2], A + B, lora_name="S"))
    assert [rig.match(A + B + END, **scope) for scope in ({"salt": "S"}, {"adapter": "S"}, {})] == [16, 32, 0]


def test_kind_11_images_with_the_same_placeholders_match_only_themselves():
    prompt = A + B + [9] * 32
    rig = Vllm(stored([1, 2, 3, 4], prompt, extra_keys=[None, None, [["cat", 0]], [["cat", -16]]]))
    media = ([Media("cat", 32)], [Media("dog", 32)], [Media("cat", 33)], [])
    assert [rig.match(prompt + END, media=items) for items in media] == [64, 32, 32, 32]


def test_kind_12_the_events_give_the_block_size():
    prompt = list(range(2200))
    rig = Vllm(stored([1, 2], prompt[:2112], block_size=1056))
    for size in (32, 64):
        Vllm(stored([1, 2], prompt[: 2 * size], block_size=size), name=str(size), pipeline=rig.pipeline)
    assert rig.view.match(prompt, MODEL) == {"w": 2112, "32": 64, "64": 128}
    assert rig.view.match(prompt[:48] + A + B, MODEL) == {"32": 32}


def test_kind_13_a_hit_needs_the_last_window_and_no_more():
    rig = Vllm(stored([1, 2, 3], A + B + C, **WINDOW), stored([1, 2, 3], A + B + C, **FULL))
    rig.send(removed(1, group_idx=0))
    assert [rig.match(prompt + END) for prompt in (A + B + C, A + B, A)] == [48, 0, 0]
    rig.send(removed(3, group_idx=0), stored([1], A, **WINDOW))
    assert rig.match(A + B + C + END) == 32


def test_kind_13_three_blocks_with_one_hash_are_never_paired_by_guess():
    rig = Vllm(stored([2], A + B + C, kv_cache_spec_kind="mamba"))
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (0, "at_least")
    rig.send(stored([1, 2, 3], A + B + C, **FULL))
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (32, "exact")


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
def test_kind_14_a_tokenless_cpu_store_is_a_cpu_hit(order):
    events = [
        stored([1], A, medium="gpu"),
        stored([1], [], block_size=0, medium="CPU"),
        removed(1, medium="GPU"),
    ]
    rig = Vllm()
    for number in order:
        rig.send(events[number])
    assert rig.view.match_by_tier(A + END, MODEL) == {"w": (0, 16, 16, 16)}
    rig.send(removed(9, medium="CPU"))  # until a tier has announced an eviction, it may over-claim
    assert (rig.match(A + END), rig.status.accuracy) == (16, "exact")


def test_kind_14_an_unknown_tier_is_not_the_gpu():
    rig = Vllm(stored([1], A), stored([2], B, parent=1, medium="TAPE"), removed(1, medium="TAPE"))
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "at_least")


def test_kind_15_ranks_that_share_a_topic_have_no_false_gaps():
    rig = Vllm()
    for sequence, tokens in enumerate((A, B, C)):
        for rank in (1, 0) if sequence < 2 else (1,):
            rig.send(stored([sequence + 1], tokens, parent=sequence or None), rank=rank, sequence=sequence)
    assert rig.view.match(A + B + C + END, MODEL) == {"w/0": 32, "w/1": 48}
    assert {name: (w.rank, w.accuracy) for name, w in rig.view.workers().items()} == {
        "w/0": (0, "exact"),
        "w/1": (1, "exact"),
    }
