"""A fleet in the middle of an upgrade: a release's real programs on one bus with today's.

`make check-compatibility` builds each release and runs this. It needs git history, so `make test` does not.
"""

import sys
from pathlib import Path

import pytest

from compatibility.client import Client
from compatibility.traffic import probes_in, stand_ins, traffic_of
from harness.processes import kvbus
from harness.waiting import caught_up, until

BUILT = Path(__file__).parents[2] / "build/releases"


@pytest.mark.parametrize("older", ["consumer", "bridge"])
def test_either_side_may_be_the_older(release, older, bus_address, processes, monkeypatch):
    environment = BUILT / release.name / "venv"
    pythons = dict.fromkeys(("consumer", "bridge"), sys.executable) | {older: environment / "bin/python"}

    def use_command_of(side):
        # Without -P, Python would find the working tree's package before the release's.
        monkeypatch.setattr("harness.processes.KVBUS", [pythons[side], "-P", "-m", "kvbus"])

    def consumer():
        return Client(pythons["consumer"], release, bus_address)

    with stand_ins(traffic_of(release)) as engines, consumer() as early:
        assert Path(early.ask("package")).is_relative_to(environment) == (older == "consumer")
        use_command_of("bridge")
        bridge = processes.bridge(bus_address, *(engine.table for engine in engines))
        for engine in engines:
            engine.wait_for_bridge(early)
            early.check(engine, engine.play(engine.before, early))
        loaded = Path(f"/proc/{bridge.pid}/maps").read_text()
        assert (f"{environment}/" in loaded) == (older == "bridge")

        with consumer() as late:  # it missed every update, so it needs snapshots
            for engine in engines:
                caught_up(late, engine.name, engine.sent)
                late.check(engine, engine.probes_at_cut)
            for engine in engines:
                late.check(engine, engine.play(engine.after, late))

        [engine] = [each for each in engines if each.name == "vllm-scopes"]

        def held():
            """The adapters that have a hit. None stands for the base model."""
            probes = probes_in(engine.before)
            return {probe["adapter"] for probe in probes if early.answers(engine, probe)["match"]}

        caught_up(early, engine.name, engine.sent)
        use_command_of("consumer")
        before = held()
        adapter = min(before - {None})
        for flags, left in ((("--adapter", adapter), before - {adapter}), ((), set())):
            done = kvbus("reset", engine.name, "--bus", bus_address, *flags)
            assert done.returncode == 0, done.stderr
            until(lambda left=left: held() == left, "the reset to reach the consumer")
