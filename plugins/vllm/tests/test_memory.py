"""What the bridge keeps stays bounded, whatever the engine sends."""

from dataclasses import replace

import msgspec
import pytest

from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import RankIdentity
from kvbus.plugin.ledger import SPARE_NAMES
from kvbus.tools.pipeline import Pipeline
from support.rig import MODEL, profile_for
from support.vllm import END, A, batch, removed, stored


@pytest.mark.timeout(400)
def test_a_million_chains_with_new_salts_and_worker_names_leave_nothing_behind():
    pipeline, tokens = Pipeline(), msgspec.Raw(msgspec.msgpack.encode(A))
    for number in range(10):
        feed = Feed(pipeline.publisher, profile_for("vllm"), RankIdentity(f"w{number}"))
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


def test_lost_removals_meet_a_cap_that_shows_in_the_counters():
    pipeline = Pipeline()
    feed = Feed(pipeline.publisher, replace(profile_for("vllm"), max_blocks=100), RankIdentity("w"))
    for number in range(1000):
        feed.on_message(number, batch(stored([number + 1], [number] * 16)), 0)
        pipeline.settle()
    status = pipeline.view.workers()["w"]
    assert status.counters["held"] <= 100
    assert (status.counters["held"] + status.counters["forgotten"], status.accuracy) == (1000, "at_least")
