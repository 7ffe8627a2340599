"""Every form of vLLM's events is read, and a bad one costs as little as it can."""

import itertools

import pytest

from support.rig import MODEL
from support.vllm import CLEARED, END, A, B, C, Vllm, batch, removed, stored


@pytest.mark.parametrize(
    "hashes", [[1, 2], [2**64 - 1, 2**63], [-1, -(2**63)], [b"\x01" + bytes(31), b"\x02" + bytes(31)]]
)
@pytest.mark.parametrize("form", ["map", "longer map", *range(5, 16)])
def test_every_form_of_a_store_decodes(form, hashes):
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


def test_signed_and_unsigned_are_one_hash_and_position_7_is_the_adapter():
    rig = Vllm(["BlockStored", [-1, -2], None, A + B, 16, 1, "GPU", "sql"], removed(2**64 - 2))
    assert (rig.match(A + B + END, adapter="sql"), rig.match(A + B + END, salt="sql")) == (16, 0)


def test_token_pairs_decode_as_lookahead():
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
def test_a_bad_store_is_counted_and_the_rest_of_its_batch_applies(bad):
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
def test_what_cannot_be_decoded_is_a_loss_for_that_worker_alone(frames):
    rig = Vllm(stored([1, 2], A + B))
    Vllm(stored([1, 2], A + B), name="other", pipeline=rig.pipeline)
    rig.feed.on_frames(frames, 0)
    assert rig.status.accuracy == "at_least"
    assert rig.view.match(A + B + END, MODEL) == {"other": 32}
    rig.send(stored([3], C, parent=1), sequence=6)
    assert (rig.match(A + C + END), rig.match(A + B + END)) == (32, 16)
    rig.send(CLEARED)
    assert rig.status.accuracy == "exact"
