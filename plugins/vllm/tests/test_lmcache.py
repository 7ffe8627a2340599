"""Chunks under a connector's own hashes, with tokens but no adapter or salt."""

from support.rig import MODEL
from support.vllm import CLEARED, END, A, B, C, Vllm, removed, stored

D = list(range(400, 416))
PROMPT = A + B + C + D
CHUNKS = [stored([901], A + B, None, 32, medium="CPU"), stored([902], C + D, 901, 32, medium="CPU")]


def on_gpu(first=1, salt=None):
    keys = [[salt] if salt else None, None, None, None]
    return stored(list(range(first, first + 4)), PROMPT, extra_keys=keys, group_idx=0)


def test_chunks_outlive_the_gpus_copy_and_count_only_whole():
    rig = Vllm(on_gpu(), *CHUNKS, removed(4, 3, 2, 1))
    assert rig.view.match_by_tier(PROMPT + END, MODEL) == {"w": (0, 64, 64, 64)}
    assert (rig.match(A + B + C + END), rig.match(PROMPT), rig.status.accuracy) == (32, 48, "at_most")
    rig.send(removed(902, medium="CPU"))
    assert (rig.match(PROMPT + END), rig.status.accuracy) == (32, "exact")


def test_a_reset_of_the_gpu_spares_them():
    assert Vllm(on_gpu(), *CHUNKS, CLEARED).match(PROMPT + END) == 64


def test_they_take_the_salt_of_the_only_scope_that_has_their_tokens():
    rig = Vllm(on_gpu(salt="s"), *CHUNKS, removed(4, 3, 2, 1))
    assert (rig.match(PROMPT + END, salt="s"), rig.match(PROMPT + END)) == (64, 0)


def test_they_are_never_given_to_one_of_two_scopes_by_guess():
    rig = Vllm(
        on_gpu(salt="s"), on_gpu(11), *CHUNKS, removed(1, 2, 3, 4, 11, 12, 13, 14), removed(9, medium="CPU")
    )
    assert (rig.match(PROMPT + END, salt="s"), rig.match(PROMPT + END), rig.status.accuracy) == (
        0,
        0,
        "at_least",
    )


def test_an_adapter_that_has_stored_nothing_may_still_hit_them():
    rig = Vllm(on_gpu(), adapter_paths={"sql": "adapters/sql"})
    assert rig.status.accuracy == "exact"
    rig.send(*CHUNKS, removed(9, medium="CPU"))
    assert (rig.match(PROMPT + END, adapter="sql"), rig.status.accuracy) == (0, "at_least")


def test_a_chunk_whose_text_the_gpu_never_had_is_not_plain_text():
    rig = Vllm(stored([1], D, extra_keys=[None], group_idx=0), *CHUNKS, removed(9, medium="CPU"))
    assert (rig.match(PROMPT + END), rig.status.accuracy) == (0, "at_least")
    assert "LMCache" in rig.status.reasons[0]
