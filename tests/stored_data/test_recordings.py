"""A recording that a release's `kvbus record` wrote still gives the engine's answers."""

import gzip
import json

from harness.processes import kvbus
from stored_data.folders import HOME
from stored_data.traffic import all_traffic


def test_a_released_recording_verifies(tmp_path):
    traffic = all_traffic()["vllm-offload"]
    # The command writes no probes, so add the one that comes after its last message.
    probe = traffic["steps"][traffic["cut"]] | {"type": "probe"}
    recorded = gzip.decompress((HOME / "455d372/recording.jsonl.gz").read_bytes()).decode()
    (path := tmp_path / "recording.jsonl").write_text(recorded + json.dumps(probe))
    done = kvbus("verify", path, "--json")
    assert (done.returncode, json.loads(done.stdout)["answers"]) == (0, [probe["cached_tokens"]])
