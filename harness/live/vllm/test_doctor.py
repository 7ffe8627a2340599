"""`kvbus doctor`, `record` and `top` against a server with a real model."""

import json

import pytest

from harness.engines.vllm import Vllm
from harness.processes import kvbus


@pytest.fixture(scope="module")
def engine(shared_processes):
    return f"vllm={Vllm(shared_processes, 'smol', blocks=64).wait().url}"


def output_of(*arguments):
    done = kvbus(*arguments)
    print("\n$ kvbus", *arguments, f"\n{done.stderr}{done.stdout}")
    return done.stderr + done.stdout


def test_a_new_server_is_silent_until_it_is_probed(engine):
    assert "silent:" in output_of("doctor", engine)
    assert "ok       probe:" in output_of("doctor", engine, "--probe")


def test_tokens_that_are_not_the_servers_are_noticed(engine, tmp_path):
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    assert "prompt_differs:" in output_of("doctor", engine, "--request", request, "--tokens", "19556")


def test_its_events_are_recorded_and_verified(engine, tmp_path):
    recording = tmp_path / "events.jsonl.gz"
    assert "saved" in output_of("record", engine, "--output", recording, "--seconds", 1)
    assert "accuracy exact" in output_of("verify", recording)


def test_a_running_bridge_is_examined(engine, processes):
    processes.start("bridge", engine).wait_for_port(7600)
    assert "ok       probe:" in output_of("doctor", "--probe")
    assert "exact" in output_of("top")
