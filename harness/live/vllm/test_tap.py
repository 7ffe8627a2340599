"""vLLM with only the plugin, and a router that has only its URL. The models are tiny and random."""

import json
import os

import msgspec
import pytest
import zmq

from harness.client import complete, fetch
from harness.engines.server import MODELS
from harness.engines.vllm_with_tap import TappedVllm
from harness.live.taps import check_a_late_start_and_a_loss, is_exact, total
from harness.network import Host
from harness.processes import kvbus
from harness.router import ROUTER, start_router
from harness.traffic import MODEL
from harness.waiting import until

BLOCKS = 96
SETUPS = {
    "llama": {"model": "llama"},
    "gemma4": {"model": "gemma4"},
    "0.36": {"model": "llama", "no_model": True},
    "0.36-two-ranks": {
        "model": "llama",
        "no_model": True,
        "flags": ["--data-parallel-size", "2", "--api-server-count", "1"],
    },
}
PROMPT = {"model": MODEL, "prompt": list(range(1000, 1100)), "max_tokens": 1}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_late_start_and_a_loss_both_end_exact(processes, tmp_path, setup):
    server = TappedVllm(processes, blocks=BLOCKS, **SETUPS[setup]).wait()
    recording = tmp_path / f"live-tap-{setup}.jsonl.gz"
    check_a_late_start_and_a_loss(processes, server, "vllm", recording, whole_blocks=True)


def test_an_idle_reset_shows_at_once_and_the_tools_and_the_operators_own_events_work(processes, tmp_path):
    own_events = {
        "enable_kv_cache_events": True,
        "endpoint": "tcp://*:5557",
        "replay_endpoint": "tcp://*:5558",
    }
    server = TappedVllm(
        processes,
        "llama",
        blocks=BLOCKS,
        flags=["--kv-events-config", json.dumps(own_events), "--api-server-count", "2"],
    ).wait()
    assert "The kvbus tap is on" in server.process.log
    complete(server.url, PROMPT)
    with zmq.Context.instance().socket(zmq.DEALER) as replay:
        replay.rcvtimeo = 60_000
        replay.connect("tcp://127.0.0.1:5558")
        replay.send_multipart([b"", bytes(8)])
        [stored] = msgspec.msgpack.decode(replay.recv_multipart()[-1])[1]
    assert (stored["type"], stored["token_ids"]) == ("BlockStored", PROMPT["prompt"][:96])

    examined = kvbus("doctor", f"vllm={server.url}", "--probe").stdout
    assert "faults: 0" in examined and "warnings: 0" in examined, examined
    recording = tmp_path / "recording.jsonl"
    assert not kvbus("record", f"vllm={server.url}", "--output", recording, "--seconds", 0).returncode
    with recording.open("a") as file:
        print(json.dumps({"type": "probe", "tokens": PROMPT["prompt"], "cached_tokens": 96}), file=file)
    assert "1 exact, 0 over, 0 under; accuracy exact" in kvbus("verify", recording).stdout

    start_router(processes, f"vllm={server.url}", serving=1, quick_heartbeats=True)
    until(lambda: total("gpu"))
    fetch(f"{server.url}/reset_prefix_cache", {})
    until(lambda: not total("gpu") and is_exact())


def test_a_replaced_adapter_stops_matching_at_once_and_a_restart_is_followed(processes, tmp_path):
    other = tmp_path / "other"
    other.symlink_to(MODELS / "adapter")
    server = TappedVllm(
        processes,
        "llama",
        blocks=BLOCKS,
        no_model=True,
        flags=["--enable-lora", "--lora-modules", f"sql={MODELS / 'adapter'}"],
        variables={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
    ).wait()
    body = PROMPT | {"model": "sql"}
    complete(server.url, body)
    start_router(processes, f"vllm={server.url}", serving=1, quick_heartbeats=True)
    for path, hit in ((other, 0), (MODELS / "adapter", 96)):
        losses = total("losses")
        fetch(
            f"{server.url}/v1/load_lora_adapter",
            {"lora_name": "sql", "lora_path": str(path), "load_inplace": True},
        )
        until(lambda losses=losses: total("losses") > losses and is_exact())
        reply = complete(ROUTER, body)
        assert reply.predicted_tokens == reply.cached_tokens == hit

    server.restart()  # its new tap has another port
    until(lambda: is_exact() and not total("gpu"))
    complete(server.url, body)
    until(lambda: total("gpu"))


def test_only_holders_of_the_secret_read_an_engine_on_another_host(processes):
    secret = {"KVBUS_SECRET": "the fleet's secret"}
    without, guarded = (
        TappedVllm(
            processes, "llama", blocks=BLOCKS, no_model=True, host=Host(processes), variables=variables
        )
        for variables in ({}, secret)
    )
    complete(guarded.wait().url, PROMPT)

    def doctor(server, variables):
        return kvbus("doctor", f"vllm={server.url}", "--probe", env=os.environ | variables).stdout

    assert "listens only on its own machine" in doctor(without.wait(), secret)
    assert "there is none here" in doctor(guarded, {})
    assert "refuses this secret" in doctor(guarded, {"KVBUS_SECRET": "another"})
    assert "faults: 0" in doctor(guarded, secret)
