import msgspec
import pytest

from kvbus.base.hashing import canonical_hash
from kvbus.plugin import KvbusError, Media
from kvbus.plugin.ledger import BridgeLedger
from kvbus_sglang.dialect import SglangDialect
from kvbus_sglang.engine import Sglang as Engine
from kvbus_sglang.options import Options
from support import vllm
from support.rig import MODEL
from support.sglang import Sglang, hashes, pool_report, removed, report, stored
from support.vllm import CLEARED, END, batch

PROMPT = list(range(100, 228))  # eight pages of 16
PAGES = hashes(PROMPT)


def as_array(event, *tail):
    return [*event.values(), *tail]


def test_one_match_ranks_vllm_and_sglang_workers_of_any_page_size():
    fine = Sglang(stored(PROMPT[:77], page=1))
    Sglang(stored(PROMPT, page=64), name="coarse", pipeline=fine.pipeline)
    vllm.Vllm(vllm.stored([1, 2, 3, 4, 5], PROMPT[:80]), name="vllm", pipeline=fine.pipeline)
    assert fine.view.match(PROMPT + END, MODEL) == {"coarse": 128, "vllm": 80, "w": 77}
    assert fine.view.match(PROMPT, MODEL) == {"coarse": 64, "vllm": 80, "w": 77}
    assert fine.view.match(PROMPT[:63], MODEL) == {"vllm": 48, "w": 62}


@pytest.mark.parametrize("page", [1, 16])
def test_array_events_of_one_page_each_with_a_salt(page):
    pages = [stored(PROMPT[: page * (n + 1)], page, start=n, cache_salt="s") for n in range(4)]
    sglang = Sglang(*([*as_array(event)[:7], {"cache_salt": "s"}] for event in pages), version="0.5.19")
    assert (sglang.match(PROMPT, salt="s"), sglang.match(PROMPT)) == (4 * page, 0)
    sglang.send(["BlockRemoved", pages[3]["block_hashes"]])
    assert sglang.match(PROMPT, salt="s") == 3 * page


def test_a_page_matches_from_whichever_hicache_tier_has_it():
    sglang = Sglang(stored(PROMPT), stored(PROMPT, medium="CPU_PINNED"), removed(*PAGES))
    assert (sglang.match(PROMPT + END), sglang.status.counters["gpu"]) == (128, 0)
    sglang.send(stored(PROMPT[:32]), removed(*PAGES, medium="CPU_PINNED"))
    assert (sglang.match(PROMPT + END), sglang.status.accuracy) == (32, "exact")


@pytest.mark.parametrize(("on_host", "loaded"), [(9, 0), (10, 10)])
def test_a_load_of_under_ten_tokens_from_the_host_is_skipped(on_host, loaded):
    prompt = PROMPT[: 19 + on_host]
    events = stored(prompt[:19], 1), stored(prompt, 1, medium="CPU_PINNED")
    assert Sglang(*events).match(PROMPT) == 19 + loaded
    # Window KV is loaded however short the run is, and the upper bound must allow for that.
    assert Sglang(*events, sliding_window=True).match(PROMPT) == 19 + on_host


@pytest.mark.parametrize(("page", "accuracy"), [(1, "estimate"), (16, "at_least")])
def test_after_a_loss_a_load_from_the_host_may_be_shorter_than_it_looks(page, accuracy):
    sglang = Sglang(stored(PROMPT[:16], page))
    sglang.publish(batch(), sequence=5)
    assert sglang.status.accuracy == "at_least"
    # If all but a few of these tokens are on the GPU, the engine does not load those few.
    sglang.publish(batch(stored(PROMPT[:32], page, medium="CPU_PINNED")), sequence=6)
    assert (sglang.match(PROMPT), sglang.status.accuracy) == (32, accuracy)


def test_the_upper_bound_keeps_a_short_load_if_the_blocks_on_the_gpu_may_be_another_scopes():
    on_gpu, on_host = stored(PROMPT[:19], 1), stored(PROMPT[:25], 1, medium="CPU_PINNED")
    for sglang in Sglang(on_gpu, on_gpu, on_host), Sglang(on_gpu, on_host, elastic_ep=True):
        assert (sglang.match(PROMPT), sglang.status.accuracy) == (25, "at_most")


@pytest.mark.parametrize("options", [{}, {"flexkv": True}])
def test_a_parent_that_is_stored_again_is_still_removed_once(options):
    parent, child = stored(PROMPT[:64], start=2), stored(PROMPT, start=4)
    sglang = Sglang(stored(PROMPT[:32]), parent, parent, child, removed(*PAGES[2:]), **options)
    assert sglang.match(PROMPT) == 32


def test_flexkv_may_store_a_first_page_again_and_holds_more_than_it_says():
    sglang = Sglang(stored(PROMPT[:32]), stored(PROMPT), removed(*PAGES), flexkv=True)
    assert (sglang.match(PROMPT), sglang.status.accuracy) == (0, "at_least")


def test_a_release_that_hides_salts_errs_both_ways():
    """The engine has this prompt under a salt, and not as plain text."""
    sglang = Sglang(as_array(stored(PROMPT)), version="0.5.11")
    assert (sglang.match(PROMPT, salt="s"), sglang.match(PROMPT), sglang.status.accuracy) == (
        0,
        112,
        "estimate",
    )


def test_a_storage_backends_events_change_nothing():
    sglang = Sglang(stored(PROMPT[:32]), stored(PROMPT, ownership="kvcr"), removed(*PAGES, ownership="kvcr"))
    assert (sglang.match(PROMPT), sglang.status.accuracy) == (32, "at_least")


def test_a_hidden_scope_stays_out_of_the_base_scope_with_all_below_it():
    sglang = Sglang(stored(PROMPT[:32], extra_key="k"), stored(PROMPT, start=2, extra_key="k"))
    assert (sglang.match(PROMPT), sglang.status.accuracy) == (0, "at_least")


def test_an_invisible_scope_is_counted_and_noticed():
    sglang = Sglang(stored(PROMPT), stored(PROMPT), removed(*PAGES))
    assert (sglang.match(PROMPT + END), sglang.status.accuracy) == (128, "at_most")


def test_it_is_noticed_after_a_late_join_too():
    sglang = Sglang()
    sglang.send(stored(PROMPT), stored(PROMPT), sequence=500)
    assert sglang.status.accuracy == "estimate"


def test_the_tap_tells_of_an_invisible_scope():
    sglang = Sglang(stored(PROMPT), report(live=PAGES, keyed=True))
    sglang.send(report())
    assert sglang.status.accuracy == "at_most"
    sglang.send(CLEARED, report())
    assert sglang.status.accuracy == "exact"


def test_a_release_that_was_taken_for_silent_still_hides_scopes():
    sglang = Sglang(as_array(stored(PROMPT)), version="0.5.9", sliding_window=True)
    assert (sglang.match(PROMPT), sglang.status.accuracy) == (112, "estimate")


def test_a_silent_release_that_the_tap_does_not_know_errs_low():
    assert Sglang(report(off="unknown"), version="0.5.8").status.accuracy == "at_least"


def test_matching_stops_at_a_media_block():
    pads = [2**62 + 5] * 20
    sglang = Sglang(stored(PROMPT[:40] + pads + PROMPT[60:]), multimodal=True)
    query = PROMPT[:40] + [5] * 20 + PROMPT[60:]
    assert sglang.match(query) == sglang.match(query, media=[Media("image", 40)]) == 32
    assert sglang.status.accuracy == "at_least"


def test_a_salt_that_is_spelt_like_the_engines_own():
    salt = "sglang-mm-v1:abc"
    assert Sglang(stored(PROMPT, cache_salt=salt)).match(PROMPT, salt=salt) == 0
    assert Sglang(stored(PROMPT, cache_salt=f"sglang-mm-page-v1:user:{salt}")).match(PROMPT, salt=salt) == 112


@pytest.mark.parametrize(
    ("options", "accuracy"),
    [
        ({"version": "0.5.17"}, "estimate"),
        ({"version": "0.5.22"}, "estimate"),
        ({"version": "0.5.22", "lora": False}, "exact"),
        ({"version": "0.5.22", "format": "dynamo"}, "exact"),
        ({"version": "0.5.6.post2"}, "estimate"),
        ({"version": "0.5.9", "sliding_window": True}, "at_least"),
        ({"version": "1.0.1", "recurrent": True}, "at_most"),
        ({"version": "1.0.1", "layout_unknown": True}, "at_most"),
        ({"version": "0.5.9", "layout_unknown": True}, "at_least"),
        ({"version": "1.0.1", "storage": True}, "at_least"),
        ({"version": "0.0.0"}, "exact"),
    ],
)
def test_what_a_release_hides(options, accuracy):
    assert Sglang(CLEARED, **options).status.accuracy == accuracy


def test_a_release_with_unchained_hashes_is_refused_by_name():
    with pytest.raises(KvbusError, match=r"SGLang 0\.5\.5\.post3 cannot be indexed"):
        Options(version="0.5.5.post3")
    sglang = Sglang(as_array(stored(PROMPT[:16], block_hashes=[hash(tuple(PROMPT[:16]))])))
    assert sglang.match(PROMPT) == 0
    assert "0.5.5 or earlier" in str(sglang.status.reasons)


@pytest.mark.parametrize(
    "bad",
    [{"type": "New"}, stored(PROMPT, token_ids=[1]), stored(PROMPT, block_size=None), stored(PROMPT, 4)],
)
def test_a_bad_event_spoils_no_other(bad):
    sglang = Sglang(stored(PROMPT[:32]), bad, stored(PROMPT[:48], start=2))
    assert (sglang.match(PROMPT), sglang.status.counters["skipped"]) == (48, 1)


def test_a_removal_that_cannot_be_read_is_a_loss():
    sglang = Sglang(stored(PROMPT), removed(None))
    assert (sglang.match(PROMPT), sglang.status.accuracy) == (0, "at_least")


def test_a_prefix_counts_only_if_its_last_window_is_live():
    sglang = Sglang(stored(PROMPT), report(live=PAGES[:1] + PAGES[5:]), sliding_window=True)
    assert [sglang.match(PROMPT[:n] + END) for n in (16, 96, 112, 128)] == [16, 16, 112, 128]
    assert sglang.status.accuracy == "exact"
    sglang.send(report(dead=PAGES[6:7]))
    assert sglang.match(PROMPT + END) == 16


def test_a_prefix_counts_only_if_its_last_page_has_a_checkpoint():
    sglang = Sglang(
        stored(PROMPT), pool_report({"kind": "state", "live": [PAGES[1], PAGES[5]]}), recurrent=True
    )
    assert [sglang.match(PROMPT[:n] + END) for n in (16, 32, 80, 96, 128)] == [0, 32, 32, 96, 96]
    assert sglang.status.accuracy == "exact"
    sglang.send(pool_report({"kind": "state", "dead": [PAGES[5]], "host_live": [PAGES[2]]}))
    assert sglang.match(PROMPT) == 48


def test_a_node_that_is_backed_up_twice_is_removed_from_the_host_once():
    backup, quiet = stored(PROMPT, medium="CPU_PINNED"), pool_report({"kind": "state"})
    sglang = Sglang(
        stored(PROMPT), backup, backup, removed(*PAGES), removed(*PAGES, medium="CPU_PINNED"), quiet
    )
    assert sglang.status.counters["held"] == 0


CHECKPOINTS = pool_report({"kind": "state", "live": PAGES[:1], "host_live": PAGES[:2]})


@pytest.mark.parametrize("first", [report(live=PAGES[:1]), CHECKPOINTS])
@pytest.mark.parametrize(
    "last", [report(off="it met an error"), removed(12345), pool_report({"kind": "new"})]
)
def test_when_the_tap_stops_or_cannot_be_read_the_worker_falls_back_to_the_upper_bound(first, last):
    sglang = Sglang(stored(PROMPT), first)
    sglang.send(last)
    assert (sglang.match(PROMPT + END), sglang.status.accuracy) == (128, "at_most")
    sglang.send(removed(*PAGES))
    assert sglang.status.counters["held"] == 0


def test_the_tap_is_evidence_of_the_layout():
    assert Sglang(report(), layout_unknown=True).status.accuracy == "exact"


def test_a_free_that_is_reported_after_the_revival_leaves_the_page_live():
    sglang = Sglang(stored(PROMPT), report(live=PAGES))
    sglang.send(report(live=PAGES))
    sglang.send(report(dead=PAGES))
    assert sglang.match(PROMPT + END) == 128


def test_a_bridge_that_joins_late_learns_of_the_tap():
    sglang = Sglang(sliding_window=True)
    sglang.send(stored(PROMPT), report(live=PAGES[6:]), sequence=500)
    assert (sglang.match(PROMPT + END), sglang.match(PROMPT), sglang.status.accuracy) == (128, 0, "at_least")


def test_a_restored_translator_knows_the_tap_and_the_reserve():
    engine, options, ledger = Engine(), Options(sliding_window=True), BridgeLedger(canonical_hash(b""), MODEL)
    first = engine.translator(options, ledger)
    first.apply(engine.decode(batch(stored(PROMPT, paired=True), report()))[0].events)
    second = engine.translator(options, ledger)
    assert ledger.caveats()
    second.restore(msgspec.msgpack.decode(msgspec.msgpack.encode(first.save())))
    assert (ledger.caveats(), ledger.reserve) == ({}, 2)


def test_a_removal_whose_hashes_are_some_other_extension_is_a_loss():
    odd = {"type": "BlockRemoved", "block_hashes": msgspec.msgpack.Ext(ord("B"), bytes(8))}
    rig = Sglang(stored(PROMPT), odd)
    assert (rig.match(PROMPT + END), rig.status.accuracy) == (0, "at_least")


def test_a_store_that_the_ledger_refuses_is_skipped_with_the_ledgers_reason():
    sglang = Sglang(stored(PROMPT[:32]) | {"block_hashes": [1, 1]})
    assert "a malformed store was skipped: a store repeats a hash" in sglang.status.reasons


def test_an_unknown_event_or_a_newer_release_costs_the_label():
    assert Sglang(stored(list(range(16))), {"type": "Novel"}).status.accuracy == "estimate"
    assert [
        Sglang(stored(list(range(16))), version=each).status.accuracy for each in ("1.0.1.post1", "1.1.0")
    ] == [
        "exact",
        "estimate",
    ]


@pytest.mark.parametrize(
    ("body", "format_", "accuracy"),
    [
        ({"extra_key": "k"}, "default", "at_most"),
        ({"extra_key": "k"}, "dynamo", "exact"),
        ({}, "default", "exact"),
    ],
)
def test_a_routed_request_with_an_extra_key_costs_the_label_where_events_hide_it(body, format_, accuracy):
    rig = Sglang(stored(list(range(16, 32))), format=format_)
    rig.worker.notice(SglangDialect().notices(body))
    rig.send(stored(list(range(16))))
    assert rig.status.accuracy == accuracy


def test_a_host_tier_may_have_a_storage_backend_behind_it():
    assert Sglang(stored(list(range(16)), medium="CPU_PINNED"), storage=None).status.accuracy == "at_least"
