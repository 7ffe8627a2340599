"""Group kinds, offload tiers, lookahead and what old releases hide."""

import pytest
from msgspec.msgpack import Ext

from kvbus import Media
from support.rig import MODEL
from support.vllm import CLEARED, END, A, B, C, Vllm, batch, removed, stored

PROMPT = list(range(96))
HASHES = [1, 2, 3, 4, 5, 6]


def full(**fields):
    return stored(HASHES, PROMPT, kv_cache_spec_kind="full_attention", **fields)


def hits(rig):
    """The hit in blocks, for each length of prompt."""
    return [rig.match(PROMPT[: 16 * blocks] + END) // 16 for blocks in range(1, 7)]


@pytest.mark.parametrize(
    ("kind", "expected", "accuracy"),
    [
        ("full_attention", [1, 1, 1, 1, 1, 1], "exact"),
        ("mla_attention", [1, 1, 1, 1, 1, 1], "exact"),
        ("sink_full_attention", [1, 1, 1, 1, 1, 1], "exact"),
        ("sliding_window", [1, 1, 1, 4, 4, 4], "exact"),
        ("sliding_window_mla", [1, 1, 1, 4, 4, 4], "exact"),
        ("mamba", [1, 1, 3, 4, 4, 6], "exact"),
        ("chunked_local_attention", [1, 1, 3, 4, 4, 6], "exact"),
        ("encoder_only_attention", [1, 2, 3, 4, 5, 6], "exact"),
        ("cross_attention", [1, 2, 3, 4, 5, 6], "exact"),
        ("unknown", [1, 1, 1, 1, 1, 1], "at_least"),
    ],
)
def test_each_kind_has_its_own_rule(kind, expected, accuracy):
    second = stored(HASHES, PROMPT, group_idx=1, kv_cache_spec_kind=kind, kv_cache_spec_sliding_window=33)
    rig = Vllm(second, full(), removed(2, 5, group_idx=1), chunk_size=48)
    assert (hits(rig), rig.status.accuracy) == (expected, accuracy)


@pytest.mark.parametrize(("window", "blocks"), [(17, 6), (18, 4)])
def test_a_window_of_w_needs_w_minus_1_tokens(window, blocks):
    event = stored(HASHES, PROMPT, kv_cache_spec_kind="sliding_window", kv_cache_spec_sliding_window=window)
    assert hits(Vllm(event, removed(5)))[-1] == blocks


def test_an_unknown_kind_is_not_full_attention_and_is_warned_of_once(caplog):
    caplog.set_level("INFO", "kvbus")
    rig = Vllm(stored([1], A, kv_cache_spec_kind="novel"))
    rig.send(stored([2], B, parent=1, kv_cache_spec_kind="novel"))
    assert (rig.match(A + B + END), rig.status.accuracy) == (0, "at_least")
    assert caplog.text.count("unknown kind 'novel'") == 1


def test_chunked_attention_of_unknown_size_is_held_to_every_block():
    rig = Vllm(full(), stored(HASHES, PROMPT, group_idx=1, kv_cache_spec_kind="chunked_local_attention"))
    assert (hits(rig), rig.status.accuracy) == ([1, 2, 3, 4, 5, 6], "at_least")
    rig.send(removed(2, group_idx=1))
    assert hits(rig) == [1] * 6
    assert "chunk_size" in rig.status.reasons[0]


def test_groups_with_no_kind_are_held_to_every_block_and_prove_no_ancestors():
    rig = Vllm(*(stored([1, 2], A + B, group_idx=group) for group in (0, 1)), removed(2, group_idx=1))
    assert (rig.match(A + B + END), rig.status.accuracy) == (16, "at_least")
    rig.send(*(stored([3], C, parent=2, group_idx=group) for group in (0, 1)), sequence=9)
    assert rig.match(A + B + C + END) == 0


def test_a_hit_is_a_multiple_of_every_groups_block_size():
    rig = Vllm(full(), stored([3, 6], PROMPT, block_size=48, group_idx=1, kv_cache_spec_kind="mamba"))
    assert hits(rig) == [0, 0, 3, 3, 3, 6]


def test_an_entry_inside_a_block_is_passed_over():
    rig = Vllm(stored([4], PROMPT[:64], block_size=64), stored([6], PROMPT[80:], parent=5))
    assert (hits(rig), rig.status.accuracy) == ([0, 0, 0, 4, 4, 4], "at_least")


@pytest.mark.parametrize("infos", [None, [None] * 6, [None] * 5 + [{"mm_objects": [{"mm_hash": 1}]}]])
@pytest.mark.parametrize("place", [0, 1, 2, 4])
def test_media_info_may_stand_anywhere_among_an_arrays_trailing_fields(infos, place):
    tail = [[["s"]] + [None] * 5, 1, "sliding_window", 17]
    tail.insert(place, infos)
    window = ["BlockStored", HASHES, None, PROMPT, 16, None, "GPU", None, *tail]
    rig = Vllm(window, ["BlockRemoved", [1, 2], "GPU", 1], version="0.22.1", eagle=False)
    assert rig.match(PROMPT + END, salt="s") == (80 if infos and infos[-1] else 96)


def test_tiers_are_cumulative():
    offloads = [stored([n], [], block_size=0, medium=medium) for n, medium in ((2, "CPU"), (3, "STORAGE"))]
    remote = stored([4], [], block_size=0, medium="STORAGE", locality="REMOTE")
    rig = Vllm(full(), *offloads, remote, removed(2, 3, 4, 5, 6))
    assert rig.view.match_by_tier(PROMPT, MODEL) == {"w": (16, 32, 48, 64)}
    rig.send(removed(2, medium="CPU"))
    assert rig.view.match_by_tier(PROMPT, MODEL) == {"w": (16, 16, 16, 16)}


def test_a_block_that_is_left_on_the_cpu_is_not_counted_as_stored_again():
    rig = Vllm(stored([1], A), stored([1], [], block_size=0, medium="CPU"))
    rig.send(removed(1))
    assert (rig.status.counters["cpu"], rig.status.counters["stored_tokens"]) == (1, 16)


@pytest.mark.parametrize(("size", "options"), [(48, {}), (0, {"offload_chunk_size": 48})])
def test_only_whole_offloaded_chunks_count(size, options):
    rig = Vllm(full(), stored([3, 6], [], block_size=size, medium="CPU"), removed(*HASHES), **options)
    assert (hits(rig), rig.status.accuracy) == ([0, 0, 3, 3, 3, 6], "at_most")
    assert rig.match(PROMPT) == 80  # the engine loads both chunks, and computes only the last token again
    rig.send(removed(6, medium="CPU"))
    assert (hits(rig), rig.status.accuracy) == ([0, 0, 3, 3, 3, 3], "exact")


OFFLOADS = stored([1], [], block_size=0, medium="CPU"), removed(9, medium="CPU")


@pytest.mark.parametrize(
    ("kind", "window", "accuracy"),
    [
        ("sliding_window", 32, "exact"),
        ("sliding_window", 33, "at_most"),
        ("chunked_local_attention", None, "at_most"),
    ],
)
def test_a_connector_may_need_more_blocks_than_the_gpu(kind, window, accuracy):
    second = stored(HASHES, PROMPT, group_idx=1, kv_cache_spec_kind=kind, kv_cache_spec_sliding_window=window)
    assert Vllm(full(), second, *OFFLOADS, chunk_size=48).status.accuracy == accuracy


def test_with_offloading_hits_inside_a_block_err_both_ways():
    rig = Vllm(full(), stored(HASHES, PROMPT, group_idx=1, kv_cache_spec_kind="mamba"), *OFFLOADS)
    assert rig.status.accuracy == "exact"
    rig.send(stored([7], A[:8], parent=6, block_size=8, kv_cache_spec_kind="full_attention"))
    assert rig.status.accuracy == "estimate"


def test_an_offload_store_that_leaves_out_the_salt_is_not_the_base_scope():
    rig = Vllm(stored([1], A, extra_keys=[["s"]]), stored([1], A, medium="CPU"), removed(1))
    rig.send(stored([2], B, medium="CPU"), stored([3], C, medium="CPU", extra_keys=[None]))
    assert [rig.match(A + END, salt="s"), *(rig.match(tokens + END) for tokens in (A, B, C))] == [
        16,
        0,
        0,
        16,
    ]


def test_with_offloading_a_clear_may_have_been_of_either_pool():
    rig = Vllm(stored([1], A), stored([1], [], block_size=0, medium="CPU"), removed(9, medium="CPU"), CLEARED)
    assert (rig.match(A + END), rig.status.accuracy) == (0, "at_least")


def test_with_lookahead_the_next_tokens_must_match_too():
    rig = Vllm(
        stored([1], A, lookahead_token_ids=[B[:2]]), stored([2], B, parent=1, lookahead_token_ids=[C[:2]])
    )
    prompts = (A + B + C[:2], A + B + C[:1], A + B + C[:1] + END, A + C)
    assert [rig.match(prompt) for prompt in prompts] == [32, 16, 16, 0]


def test_an_image_that_starts_in_the_lookahead_is_marked_once():
    keys = [[["cat", 16]], [["cat", 0]]]
    rig = Vllm(stored([1, 2], A + B, extra_keys=keys, lookahead_token_ids=[B[:1], C[:1]]))
    assert [rig.match(A + B + C, media=[Media(name, 16)]) for name in ("cat", "dog")] == [32, 0]


@pytest.mark.parametrize("key", [bytes(32), "image-with-no-offset", {"novel": 1}])
def test_matching_stops_at_a_block_that_no_query_can_name(key):
    assert Vllm(stored([1, 2], A + B, extra_keys=[None, [key]])).match(A + B + END) == 16


def test_an_adapter_known_by_number_alone_is_never_the_base_model():
    event = ["BlockStored", [1], None, A, 16, 3]
    assert Vllm(event).match(A + END) == 0
    assert Vllm(event, adapters={"sql": 3}).match(A + END, adapter="sql") == 16


@pytest.mark.parametrize(
    ("options", "accuracy", "words"),
    [
        ({"version": "0.16.0", "eagle": False}, "estimate", "salts or media"),
        ({"version": "0.18.1", "eagle": False}, "at_least", "where media items start"),
        ({"version": "0.30.0"}, "at_most", "EAGLE"),
        ({"version": "0.30.0", "eagle": True}, "at_most", "EAGLE"),
        ({"version": "0.30.0", "eagle": False}, "exact", ""),
        ({"version": "0.33.0rc1"}, "exact", ""),
        ({"version": "0.34.0", "speculative": True}, "at_most", "KV connector"),
        ({"version": "0.34.0", "speculative": True, "eagle": False}, "exact", ""),
        ({"version": "0.35.0", "speculative": True}, "exact", ""),
    ],
)
def test_the_accuracy_says_what_a_release_hides(options, accuracy, words):
    status = Vllm(stored([1], A), **options).status
    assert status.accuracy == accuracy
    assert words in " ".join(status.reasons)


def test_with_no_version_a_short_array_gives_an_old_release_away():
    assert (
        "salts or media"
        in Vllm(["BlockStored", [1], None, A, 16, None, "GPU"], eagle=False).status.reasons[0]
    )


@pytest.mark.parametrize("medium", ["CPU", "cpu", "STORAGE"])
def test_a_tier_may_over_claim_until_it_shows_that_it_announces_evictions(medium):
    rig = Vllm(stored([1], A), stored([1], [], block_size=0, medium=medium))
    assert rig.status.accuracy == "at_most"
    rig.send(removed(9, medium=medium))
    assert rig.status.accuracy == "exact"


@pytest.mark.parametrize(
    "odd", [stored([], C, block_size=0), stored([], C, block_size=999), stored([9], [], None, 5)]
)
def test_a_store_that_names_nothing_does_not_change_its_group(odd):
    assert Vllm(stored([1], A), odd).match(A + END) == 16


def test_a_reused_hash_does_not_send_a_chunk_round_in_circles():
    rig = Vllm(stored([1, 2], A + B), removed(1), stored([1], C, parent=2), offload_chunk_size=48)
    rig.send(stored([1], [], block_size=0, medium="CPU"))
    assert rig.match(A + B + C + END) == 0


@pytest.mark.parametrize("odd", [Ext(ord("B"), bytes(8)), Ext(ord("Q"), bytes(7)), Ext(-3, bytes(600))])
def test_a_removal_whose_hashes_are_some_other_extension_is_a_loss(odd):
    rig = Vllm(full(), removed(1) | {"block_hashes": odd})
    assert (hits(rig), rig.status.accuracy) == ([0] * 6, "at_least")


def test_packed_and_listed_removals_join_beside_a_store_that_cannot_be_read():
    hashes, prompt = [2**64 - 1 - number for number in range(60)], list(range(960))
    rig = Vllm(stored(hashes, prompt))
    one_by_one = [removed(each) for each in reversed(hashes[30:])]
    rig.publish(batch(*one_by_one, removed(*hashes[28:30]), full() | {"block_size": "16"}))
    assert rig.match(prompt + END) == 28 * 16


def test_a_store_that_the_ledger_refuses_is_skipped_with_the_ledgers_reason():
    rig = Vllm(stored([1, 1], A + B))
    assert rig.status.reasons == ("a malformed store was skipped: a store repeats a hash",)
