"""Clears, unknown parents, copies and ranks."""

from support.rig import MODEL
from support.vllm import CLEARED, END, A, B, C, Vllm, batch, removed, stored


def test_a_clear_empties_one_rank_with_its_counts_and_names():
    rig = Vllm(stored([1], A), stored([1], A))
    rig.send(stored([1], A), rank=1, sequence=0)
    Vllm(stored([1], A), name="other", pipeline=rig.pipeline)
    rig.send(CLEARED, rank=0, sequence=1)
    assert rig.view.match(A + END, MODEL) == {"w/1": 16, "other": 16}
    assert rig.view.workers()["w/0"].counters["names"] == 0
    rig.send(stored([1], A), removed(1), rank=0)
    assert "w/0" not in rig.view.match(A + END, MODEL)


def test_an_unknown_parent_is_no_root_and_its_chain_waits():
    rig = Vllm(stored([3], C, parent=2))
    assert (rig.match(C + END), rig.status.counters["orphans"], rig.status.accuracy) == (0, 1, "at_least")
    rig.send(stored([1, 2], A + B, extra_keys=[["s"], None]))
    assert (rig.match(A + B + C + END, salt="s"), rig.match(A + B + C + END)) == (48, 0)
    assert rig.status.accuracy == "exact"


def test_copies_are_counted_and_a_repeated_batch_is_not():
    rig = Vllm(stored([1, 2], A + B))
    second_copy = batch(stored([2], B, parent=1))
    rig.publish(second_copy, 1)
    rig.publish(second_copy, 1)
    rig.send(removed(2), removed(99))
    assert rig.match(A + B + END) == 32
    rig.send(removed(2))
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "exact")


def test_full_report_mode_uses_sets():
    rig = Vllm(stored([1, 2], A + B), stored([1, 2], A + B), removed(2), count_copies=False)
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "at_least")


def test_ranks_that_share_a_topic_have_no_false_gaps():
    rig = Vllm()
    for sequence, tokens in enumerate((A, B, C)):
        for rank in (1, 0) if sequence < 2 else (1,):
            rig.send(stored([sequence + 1], tokens, parent=sequence or None), rank=rank, sequence=sequence)
    assert rig.view.match(A + B + C + END, MODEL) == {"w/0": 32, "w/1": 48}
    assert {name: (w.rank, w.accuracy) for name, w in rig.view.workers().items()} == {
        "w/0": (0, "exact"),
        "w/1": (1, "exact"),
    }
