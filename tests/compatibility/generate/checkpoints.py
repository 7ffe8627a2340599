"""Has the release's bridge write its checkpoints, and notes what the release itself makes of them."""

import shutil

import kvbus
from compatibility.resuming import resume
from compatibility.traffic import stand_ins
from harness.ports import free_endpoint
from harness.waiting import PATIENCE


def write_checkpoints(processes, traffic, folder):
    shutil.rmtree(folder, ignore_errors=True)
    bus = free_endpoint()
    with stand_ins(traffic) as engines, kvbus.connect(bus) as index:
        bridge = processes.bridge(bus, *(engine.table for engine in engines), checkpoint=str(folder))
        for engine in engines:
            engine.wait_for_bridge(index)
            for probe in engine.play(engine.before, index):
                assert engine.cached(index, probe) == probe["cached_tokens"], engine.name
        bridge.terminate()  # a clean stop saves every worker
        assert bridge.wait(PATIENCE) == 0


def resumed_from(processes, traffic, folder, scratch):
    resumed = resume(processes, traffic, shutil.copytree(folder, scratch / "copy"))
    afresh = resume(processes, traffic, scratch / "empty")
    for name in traffic:
        assert resumed[name]["later"] != afresh[name]["later"], f"{name} does as well with no checkpoint"
    return resumed
