"""Situations in which other indexers go wrong. Those that need sockets are in tests/bridge/test_recovery.py."""

import msgspec
import pytest

from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.plugin.ledger import SPARE_NAMES
from kvbus.tools.pipeline import Pipeline
from kvbus_vllm import Options
from kvbus_vllm import Vllm as Plugin
from support.rig import MODEL
from support.vllm import END, A, B, C, Vllm, batch, removed, stored

ALL = stored([1, 2, 3], A + B + C)
WINDOW = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 17}


@pytest.mark.parametrize(
    ("batches", "tokens", "accuracy"),
    [
        pytest.param({0: [stored([1], A)], 2: [stored([3], C, 2)]}, 0, "at_least", id="dropped store"),
        pytest.param({0: [ALL], 2: []}, 0, "at_least", id="dropped removal"),
        pytest.param({0: [ALL], 2: [stored([3], C, 2)]}, 48, "at_least", id="a hot prefix returns"),
        pytest.param({900: [stored([3], C, 2)]}, 0, "at_least", id="late start"),
        pytest.param(
            {0: [stored([2, 3], B + C, 1)], 1: [stored([1], A)]}, 48, "exact", id="child before parent"
        ),
        pytest.param({0: [ALL, removed(2)]}, 16, "exact", id="parent removed"),
        pytest.param({0: [ALL, removed(2)], 1: [stored([2], B, 1)]}, 48, "exact", id="and stored again"),
        pytest.param({0: [ALL, ALL, removed(1, 2, 3)]}, 48, "exact", id="stored twice, removed once"),
        pytest.param({0: [ALL | WINDOW, removed(1, 2)]}, 48, "exact", id="a window group alone"),
        pytest.param({0: [ALL | {"kv_cache_spec_kind": "mamba"}]}, 48, "exact", id="a Mamba group alone"),
        pytest.param({0: [ALL, {"type": "Novel"}, removed(3)]}, 32, "exact", id="unknown event type"),
        pytest.param(
            {0: [ALL], 2**64 - 1: [], 1: [stored([3], C, 2)]}, 48, "at_least", id="huge sequence number"
        ),
        pytest.param(
            {0: [ALL, stored([4], A, extra_keys=[["tenant"]]), removed(4)]},
            48,
            "exact",
            id="another tenant's eviction",
        ),
    ],
)
def test_the_right_answer(batches, tokens, accuracy):
    rig = Vllm()
    for sequence, events in batches.items():
        rig.send(*events, sequence=sequence)
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (tokens, accuracy)


def test_kind_1_batch_0_after_batch_500_is_a_new_life_even_on_one_connection():
    rig = Vllm(ALL)
    for _ in range(500):
        rig.send()
    rig.send(stored([9], B), sequence=0)
    assert (rig.match(A + B + END), rig.match(B + END), rig.status.accuracy) == (0, 16, "exact")


def test_kind_5_a_store_lost_inside_the_engine_leaves_no_gap_but_shows_in_its_children():
    rig = Vllm(stored([1], A), stored([3], C, parent=2))
    assert (rig.match(A + B + C + END), rig.status.accuracy) == (16, "at_least")


@pytest.mark.timeout(400)
def test_kind_16_a_million_chains_with_new_salts_and_worker_names_leave_nothing_behind():
    pipeline, tokens = Pipeline(), msgspec.Raw(msgspec.msgpack.encode(A))
    for number in range(10):
        feed = Feed(pipeline.publisher, Profile("w", Plugin(), Options(), MODEL), RankIdentity(f"w{number}"))
        ledger, sizes = None, []
        for sequence in range(0, 200, 2):
            hashes = range(sequence * 1000 + 1, sequence * 1000 + 1001)
            feed.on_message(
                sequence, batch(*(stored([n], tokens, extra_keys=[[f"{number}-{n}"]]) for n in hashes)), 0
            )
            pipeline.settle(heartbeats=False)
            assert pipeline.view.match(A + END, MODEL, salt=f"{number}-{hashes[-1]}") == {f"w{number}": 16}
            feed.on_message(sequence + 1, batch(removed(*hashes)), 0)
            pipeline.settle(heartbeats=False)
            ledger = feed.workers[0].ledger.native
            sizes.append(ledger.bytes)
        assert (ledger.names, ledger.count) == (SPARE_NAMES, 0)
        assert sizes[-1] < 1.05 * sizes[10]
        feed.close()
    pipeline.settle()
    assert (pipeline.view.workers(), pipeline.publisher.workers) == ({}, {})


def test_kind_16_lost_removals_meet_a_cap_that_shows_in_the_counters():
    pipeline = Pipeline()
    feed = Feed(
        pipeline.publisher, Profile("w", Plugin(), Options(), MODEL, max_blocks=100), RankIdentity("w")
    )
    for number in range(1000):
        feed.on_message(number, batch(stored([number + 1], [number] * 16)), 0)
        pipeline.settle()
    status = pipeline.view.workers()["w"]
    assert status.counters["held"] <= 100
    assert (status.counters["held"] + status.counters["forgotten"], status.accuracy) == (1000, "at_least")
