"""The CPU of `kvbus replay` beside Dynamo's replay: python -m benchmarks.replay TRACE

Each run is a process of its own, and its start-up and its reading of the trace are counted.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

ROUNDS = 2  # the best of each is compared
PEERS = {"round_robin": ["round_robin"], "kv_router": ["least_loaded", "baseline", "kv"]}
_DYNAMO = """
import json, os, sys
os.environ["DYN_LOG"] = "error"  # or it spends CPU on a log line for each request
sys.path += ["build/dynamo", "build/dynamo-replay"]
from dynamo.replay import run_trace_replay
engine = {"engine": {"block_size": 64, "num_gpu_blocks": 16384, "worker_type": "aggregated"}}
summary = run_trace_replay(
    sys.argv[1], trace_block_size=512, router_mode=sys.argv[2], num_workers=8, extra_engine_args=engine
).summary
print(json.dumps({
    "reuse": summary["prefix_cache_reused_ratio"],
    "ttft_mean_ms": summary["mean_ttft_ms"],
    "itl_mean_ms": summary["mean_itl_ms"],
}))
"""


def measure(label: str, *arguments: str) -> tuple[float, int]:
    """CPU seconds, and the peak of resident KiB."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    figures: dict[str, Any] = json.loads(output)
    figures = figures if "reuse" in figures else next(iter(figures.values()))
    cpu = usage.ru_utime + usage.ru_stime
    print(
        f"{label:<22}{cpu:6.1f} CPU s {usage.ru_maxrss >> 10:5} MiB   "
        f"simulated: reuse {figures['reuse']:.1%}, TTFT {figures['ttft_mean_ms']:.0f} ms, "
        f"inter-token {figures['itl_mean_ms']:.2f} ms",
        flush=True,
    )
    return cpu, usage.ru_maxrss


def ours(label: str, trace: Path, policy: str) -> tuple[float, int]:
    return measure(label, "-m", "kvbus", "replay", str(trace), "--policy", policy, "--seed", "11", "--json")


def lengthen(trace: Path, longer: Path, times: int) -> None:
    """The trace over and over, with new prompts each time."""
    rows = [json.loads(line) for line in trace.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    span = max(row["timestamp"] for row in rows) + 1000
    ids = max(number for row in rows for number in row["hash_ids"]) + 1
    with longer.open("w") as file:
        for n in range(times):
            for row in rows:
                moved = [number + n * ids for number in row["hash_ids"]]
                print(
                    json.dumps(row | {"timestamp": row["timestamp"] + n * span, "hash_ids": moved}), file=file
                )


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("give a Mooncake trace: make bench PART=replay TRACE=conversation_trace.jsonl")
    source = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        trace, longer = Path(folder, "trace.jsonl"), Path(folder, "longer.jsonl")
        trace.write_bytes(
            gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
        )
        runs: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for _ in range(ROUNDS):
            for mode, policies in PEERS.items():
                runs[f"Dynamo {mode}"].append(measure(f"Dynamo {mode}", "-c", _DYNAMO, str(trace), mode))
                for policy in policies:
                    runs[policy].append(ours(f"kvbus {policy}", trace, policy))
        for mode, policies in PEERS.items():
            for policy in policies:
                print(
                    f"{policy}: {min(runs[policy])[0] / min(runs[f'Dynamo {mode}'])[0]:.2f} of Dynamo's CPU"
                )
        cpu, memory = min(runs["kv"])
        lengthen(trace, longer, 10)
        long_cpu, long_memory = ours("kvbus kv, 10x as long", longer, "kv")
        print(f"  {long_cpu / cpu:.1f}x the CPU, {long_memory / memory:.1f}x the memory")


if __name__ == "__main__":
    main()
