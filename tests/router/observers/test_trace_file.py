import json
import resource

import pytest

from harness.processes import kvbus as run_kvbus
from harness.waiting import until
from kvbus.router.observers.trace_file import TraceFile
from kvbus.router.record import TracedPrompt


def test_a_full_disk_leaves_no_half_line_in_the_trace(tmp_path, caplog):
    trace, prompt = TraceFile(path := tmp_path / "trace.jsonl"), TracedPrompt(0, 16, [1])
    trace.write(prompt, 1, 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        trace.write(prompt, 2, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trace.write(prompt, 3, 0)
    assert [json.loads(line)["output_length"] for line in path.read_text().splitlines()] == [1, 3]
    assert "cannot write the trace" in caplog.text


def test_a_captured_trace_has_no_secrets_and_replays_to_the_same_reuse(server, front, tmp_path):
    trace = tmp_path / "trace.jsonl"
    router = front([server()], "--trace", trace)
    cached = asked = 0
    for turn in range(1, 4):
        for salt in ("pepper", "paprika"):
            usage = router.complete("confidential " * 9 * turn, cache_salt=salt).json["usage"]
            cached, asked = (
                cached + usage["prompt_tokens_details"]["cached_tokens"],
                asked + usage["prompt_tokens"],
            )
    until(lambda: len(trace.read_text().splitlines()) == 6)
    keys = {
        "timestamp",
        "input_length",
        "output_length",
        "cached_tokens",
        "hash_tokens",
        "hash_ids",
        "recorded",
    }
    assert all(json.loads(line).keys() == keys for line in trace.read_text().splitlines())
    flags = "--workers", 1, "--block-size", 16, "--policy", "kv", "--concurrency", 1, "--json"
    assert json.loads(run_kvbus("replay", trace, *flags).stdout)["kv"]["reuse"] == pytest.approx(
        cached / asked, abs=1e-4
    )
