"""Writes a release's data files, with the code of its commit. CONTRIBUTING.md has the command."""

import sys
import tempfile
from base64 import b64encode
from pathlib import Path

from compatibility.keepsake import KeepsakeRouter, fleet

import kvbus
from harness.ports import free_endpoint
from harness.processes import Processes, toml
from harness.processes import kvbus as run_kvbus
from harness.waiting import PATIENCE, until
from stored_data.folders import HOME, write
from stored_data.replaying import meaning_of
from stored_data.traffic import all_traffic, history_of, probes_in, stand_ins
from stored_data.wire import BridgeEnd, ConsumerEnd, messages_in
from support.engines import ZmqEngine

_WORKER = "vllm-scopes"


def capture_stream(processes, traffic):
    """What the bridge, a consumer, `kvbus reset` and `kvbus drain` put on the bus."""
    bus = free_endpoint()
    with stand_ins({_WORKER: traffic[_WORKER]}) as [engine], ConsumerEnd(bus) as consumer:
        # With heartbeats this rare, their timeout outlasts any test that plays them back.
        # With no replay the epoch begins at the first batch, by when this consumer is sure to hear it.
        bridge = processes.bridge(bus, engine.table | {"replay": None}, heartbeat=60)
        consumer.greeting()
        with kvbus.connect(bus) as index:
            engine.wait_for_bridge(index)
        engine.send(engine.before)
        until(lambda: messages_in(consumer.greeting())[0]["counters"]["batches"] == engine.sent)
        payloads = {"heartbeat": consumer.greeting()}
        # An epoch starts empty, so a consumer needs no update of an earlier one.
        wanted = {"type": "update", "epoch": messages_in(payloads["heartbeat"])[0]["epoch"]}.items()
        heard = [frames for frames in consumer.heard if messages_in(frames[1])[0].items() >= wanted]

        with BridgeEnd() as end, kvbus.connect(end.address):
            end.greet(payloads["heartbeat"])
            payloads["fetch"] = end.answer(payloads["heartbeat"])
        payloads["snapshot"] = consumer.ask(payloads["fetch"])

        adapter = next(probe["adapter"] for probe in probes_in(engine.before) if probe["adapter"])
        commands = {
            "reset_adapter": ("reset", "--adapter", adapter),
            "reset": ("reset",),
            "drain": ("drain",),
        }
        for kind, words in commands.items():
            with BridgeEnd() as end:
                command = processes.start(*words, _WORKER, "--bus", end.address)
                end.greet(payloads["heartbeat"])
                payloads[kind] = end.answer(payloads["heartbeat"])
                command.kill()  # it waits for a confirmation, and only its request was wanted
        payloads["outcome"] = consumer.ask(payloads["drain"])

        bridge.terminate()
        while messages_in(payload := consumer.listen())[0]["type"] != "goodbye":
            pass
        payloads["goodbye"] = payload
        assert bridge.wait(PATIENCE) == 0
    assert messages_in(heard[0][1])[0]["sequence"] == 1, "the first update of the epoch was missed"
    return {
        "worker": _WORKER,
        "topic": heard[0][0].decode(),
        "updates": [b64encode(payload).decode() for _, payload in heard],
        "payloads": {kind: b64encode(payload).decode() for kind, payload in payloads.items()},
    }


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


def record_events(traffic, path, scratch):
    with ZmqEngine(history=history_of(traffic)) as engine:
        table = {key: traffic[key] for key in ("engine", "model", "options")}
        config = scratch / "record.toml"
        config.write_text(toml({}, [table | {"events": engine.events, "replay": engine.replay}]))
        assert run_kvbus("record", "--config", config, "--output", path, "--seconds", 1).returncode == 0


def record_trace(processes, path):
    with fleet() as engines:
        router = KeepsakeRouter(processes, *engines, "--trace", path)
        for turns in range(1, 5):
            router.served(
                "/v1/completions", model="org/model", prompt="one more turn of a growing chat. " * turns
            )
        until(lambda: len(path.read_text().splitlines()) == 4)


def generate(release, processes, scratch):
    traffic = all_traffic()
    write_checkpoints(processes, traffic, release / "checkpoints")
    write_drained_and_reset(processes, traffic, release / "drained_and_reset")
    write(release / "stream.json", capture_stream(processes, traffic))
    record_events(traffic["vllm-offload"], release / "recording.jsonl.gz", scratch)
    record_trace(processes, release / "replay/trace.jsonl")
    for spec in release.glob("replay/*.toml"):
        write(spec.with_suffix(".json"), meaning_of(spec, scratch))


if __name__ == "__main__":
    new_release = HOME / sys.argv[1]
    if (new_release / "checkpoints").exists():
        sys.exit(f"{new_release} has its data already, which must never change; give a new release's commit")
    (new_release / "replay").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, Processes(Path(temporary)) as started:
        generate(new_release, started, Path(temporary))
