"""Starts a real bridge on a folder of checkpoints, and notes what it then knows."""

import kvbus
from harness.ports import free_endpoint
from harness.waiting import until
from stored_data.traffic import probes_in, stand_ins


def resume(processes, traffic, checkpoints):
    """For each worker: its accuracy, its answers to the earlier prompts, and its answers to later probes."""
    bus, found = free_endpoint(), {}
    with stand_ins(traffic, resumed=True) as engines, kvbus.connect(bus) as index:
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
