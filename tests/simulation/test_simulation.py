import os
from collections import Counter

import pytest

from kvbus.bridge.events.lag import LagMeter
from kvbus.bridge.events.resets import ResetLog
from kvbus.bridge.events.sequencer import Sequencer
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.consumer.replica import Replica
from kvbus.plugin import Ledger
from support.simulation import World

SEEDS = int(os.environ.get("SEEDS", "300"))


@pytest.mark.timeout(max(SEEDS // 2, 120))
def test_nothing_is_over_claimed_and_all_heals(caplog):
    caplog.set_level("ERROR", "kvbus")
    endings = Counter()
    for seed in range(SEEDS):
        try:
            endings[World(seed).run()] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert min(endings["exact"], endings["at_least"]) > SEEDS // 10, endings


@pytest.mark.parametrize(
    "seed", [1039, 1878], ids=["a replay's end is lost after a reset", "a late batch repeats"]
)
def test_rare_sequences_of_faults(seed):
    assert World(seed).run() in ("exact", "at_least")


def trust_a_reconnected_engine(patch):
    disconnected = Sequencer.disconnected
    patch.setattr(
        Sequencer,
        "disconnected",
        lambda self: (disconnected(self), setattr(self, "_restart_possible", False)),
    )


def keep_holds_after_a_loss(patch):
    patch.setattr(Ledger, "lost", lambda self, reason: self._history.update(lost=reason))


def apply_updates_across_a_gap(patch):
    update = Replica.update
    patch.setattr(
        Replica, "update", lambda self, message: update(self, message) if self.fetch else self._apply(message)
    )


def ignore_the_engines_timestamps(patch):
    patch.setattr(LagMeter, "seconds", lambda self, now: 0.0)


def ignore_the_bridges_timestamps(patch):
    patch.setattr(Replica, "check_age", lambda self, clock, now: None)


def forget_a_reset(patch):
    patch.setattr(ResetLog, "applied", lambda self, batch, replayed: None)


def stay_live_while_a_loss_is_worked_out(patch):
    patch.setattr(
        BridgeWorker, "_is_hidden", property(lambda self: False, lambda self, value: None), raising=False
    )


@pytest.mark.parametrize(
    "plant",
    [
        trust_a_reconnected_engine,
        keep_holds_after_a_loss,
        apply_updates_across_a_gap,
        ignore_the_engines_timestamps,
        ignore_the_bridges_timestamps,
        forget_a_reset,
        stay_live_while_a_loss_is_worked_out,
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"over-claims|not exact"):
        for seed in range(300):
            World(seed).run()
