"""Prints the table of docs/benchmarks.md: python -m benchmarks.policies TRACE OTHER_TRACE"""

import gc
import json
import sys
import tempfile
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.policies.loads import HELD_OUT, TUNING, Load
from kvbus.base.lines import numbered_lines
from kvbus.replay.config import make_spec
from kvbus.replay.formats import LONGEST_LINE
from kvbus.replay.runner import replay

_TICK_MS = 3000  # the conversation trace rounds its times to this, so that about ten requests share each


def spread(trace: Path, path: Path) -> Path:
    """A copy of the trace, with each request at a random time within its tick."""
    random, rows = Random(1), (json.loads(text) for _, text in numbered_lines(trace, LONGEST_LINE))
    with path.open("w") as file:
        for row in rows:
            print(json.dumps(row | {"timestamp": row["timestamp"] + random.randrange(_TICK_MS)}), file=file)
    return path


def run(trace: Path, load: Load, policy: str, **routers: Any) -> dict[str, Any]:
    spec = make_spec(
        {"seed": 11, "trace": str(trace), "policies": [policy], "routers": routers, **load.settings}
    )
    return replay(spec, records=False)[policy].summary


def main(conversation: Path, synthetic: Path, folder: Path) -> None:
    traces = {"conversation": conversation, "synthetic": synthetic}
    traces["spread"] = spread(conversation, folder / "spread.jsonl")
    for title, loads in (("tuning load", TUNING), ("held-out load", HELD_OUT)):
        print(f"\n| {title} | pooled | `baseline` | `kv` | `kv`, 4 routers | the same, with no exchange |")
        print("|---|" + "--:|" * 5)
        for name, load in loads.items():
            trace = traces[load.trace] if isinstance(load.trace, str) else load.write(folder / "load.jsonl")
            runs = [
                run(trace, load, "baseline"),
                run(trace, load, "kv"),
                run(trace, load, "kv", count=4),
                run(trace, load, "kv", count=4, exchange=False),
            ]
            cells = " | ".join("{reuse:.1%}, {ttft_mean_ms:.1f}".format_map(each) for each in runs)
            print(f"| {name} | {runs[0]['pooled_reuse']:.1%} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("give two Mooncake traces: make bench-policies TRACE=conversation OTHER_TRACE=synthetic")
    gc.set_threshold(100_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(scratch))
