"""Has the release's bridge write its checkpoints."""

import kvbus
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.waiting import PATIENCE
from stored_data.traffic import stand_ins


def write_checkpoints(processes, traffic, folder):
    bus = free_endpoint()
    with stand_ins(traffic) as engines, kvbus.connect(bus) as index:
        bridge = processes.bridge(bus, *(engine.table for engine in engines), checkpoint=str(folder))
        for engine in engines:
            engine.wait_for_bridge(index)
            for probe in engine.play(engine.before, index):
                assert engine.cached(index, probe) == probe["cached_tokens"], engine.name
        bridge.terminate()  # a clean stop saves every worker
        assert bridge.wait(PATIENCE) == 0


def write_drained_and_reset(processes, traffic, folder):
    bus = free_endpoint()
    with stand_ins({"vllm-scopes": traffic["vllm-scopes"]}) as [engine], kvbus.connect(bus) as index:
        processes.bridge(bus, engine.table, checkpoint=str(folder))
        engine.wait_for_bridge(index)
        assert any(engine.cached(index, probe) for probe in list(engine.play(engine.before, index)))
        for command in ("drain", "reset"):  # each returns once it is on disk
            assert run_kvbus(command, engine.name, "--bus", bus).returncode == 0
