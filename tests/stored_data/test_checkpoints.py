"""Today's bridge takes up the checkpoints that a release's bridge wrote.

Replay has only the last batch that was saved. That proves the same engine life, but cannot rebuild the cache,
so the blocks come from the checkpoint or not at all.
"""

import shutil

import pytest

from harness.waiting import caught_up, until
from stored_data.folders import FIRST, HOME, RELEASES, read
from stored_data.traffic import all_traffic, history_of, probes_in, stand_ins
from support.engines import ZmqEngine

LOST = "{} lost its checkpoint's blocks. If its plugin has a new option, see the checkpoint's options digest"
# The releases took these answers for granted. Giving them must not cost a checkpoint its blocks.
NO_HIDDEN_RULES = {
    "vllm": {"drafter_window": False, "silent_tiers": False, "offload_loads": True},
    "sglang": {"layout_unknown": False},
    "trtllm": {"reuse_match_backoff": 0, "optional_groups": []},
}


def resume(processes, bus, index, traffic, checkpoints):
    """For each worker: its accuracy, its answers to the earlier prompts, and its answers to later probes."""
    found = {}
    with stand_ins(traffic, resumed=True) as engines:
        processes.bridge(bus, *(engine.table for engine in engines), checkpoint=str(checkpoints))
        first = {engine.name: engine.wait_for_bridge(index).counters for engine in engines}
        # Counters come only with heartbeats, so wait for a newer one. It will differ at least in `idle_ms`.
        until(lambda: all(index.workers()[name].counters != counters for name, counters in first.items()))
        for engine in engines:
            status = index.workers()[engine.name]
            engine.sent = status.counters["batches"]  # with no checkpoint, replay's one batch is new
            found[engine.name] = {
                "accuracy": status.accuracy,
                "earlier": [engine.tiers(index, probe) for probe in probes_in(engine.before)],
                "later": [engine.cached(index, probe) for probe in engine.play(engine.after, index)],
            }
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_released_checkpoint_brings_the_answers_back(release, processes, bus, index, tmp_path):
    traffic = all_traffic()
    for each in traffic.values():
        each["options"] |= NO_HIDDEN_RULES[each["engine"]]
    released = read(FIRST / "resumed.json")  # what the first release made of its own checkpoints
    folder = shutil.copytree(release / "checkpoints", tmp_path / "checkpoints")
    today = resume(processes, bus, index, traffic, folder)

    assert list(folder.glob("*.unusable")) == []
    for name, each in traffic.items():
        now, then = today[name], released[name]
        truth = [probe["cached_tokens"] for probe in probes_in(each["steps"][each["cut"] :])]
        if each["polled"]:
            # With no replay only the blocks' names survive, and prefixes come back as requests extend them.
            bounds = zip(then["later"], now["later"], truth, strict=True)
            assert all(least <= answer <= most for least, answer, most in bounds), LOST.format(name)
        else:
            assert now["earlier"] == then["earlier"], LOST.format(name)
            assert now["later"] == truth, name
        assert now["accuracy"] in (then["accuracy"], "exact"), name


def test_a_released_checkpoint_keeps_a_drain_and_a_reset(processes, tmp_path, bus, index):
    """The options have changed, so the bridge replays the engine's whole life, and must do the reset again."""
    traffic = all_traffic()["vllm-scopes"]
    steps = traffic["steps"][: traffic["cut"]]
    history = history_of(traffic)
    folder = shutil.copytree(HOME / "455d372/drained_and_reset", tmp_path / "checkpoints")
    with ZmqEngine(history=history) as engine:
        table = {"name": "vllm-scopes", "engine": "vllm", "model": traffic["model"]}
        table |= {"events": engine.events, "replay": engine.replay, "options": {"chunk_size": 8192}}
        processes.bridge(bus, table, checkpoint=str(folder))
        assert caught_up(index, "vllm-scopes", len(history)).drained
        prompts = [
            (probe["tokens"], traffic["model"], probe["adapter"], probe["salt"]) for probe in probes_in(steps)
        ]
        assert [prompt for prompt in prompts if index.match(*prompt)] == []
