import sys
import tempfile
from pathlib import Path

from harness.processes import Processes
from stored_data.folders import HOME, write
from stored_data.generate import checkpoints, recordings, stream
from stored_data.replaying import meaning_of
from stored_data.traffic import all_traffic


def generate(release, processes, scratch):
    traffic = all_traffic()
    checkpoints.write_checkpoints(processes, traffic, release / "checkpoints")
    checkpoints.write_drained_and_reset(processes, traffic, release / "drained_and_reset")
    write(release / "stream.json", stream.capture(processes, traffic))
    recordings.record_events(traffic["vllm-offload"], release / "recording.jsonl.gz", scratch)
    recordings.record_trace(processes, release / "replay/trace.jsonl")
    for spec in release.glob("replay/*.toml"):
        write(spec.with_suffix(".json"), meaning_of(spec, scratch))


if __name__ == "__main__":
    new_release = HOME / sys.argv[1]
    if (new_release / "checkpoints").exists():
        sys.exit(f"{new_release} has its data already, which must never change; give a new release's commit")
    (new_release / "replay").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, Processes(Path(temporary)) as started:
        generate(new_release, started, Path(temporary))
