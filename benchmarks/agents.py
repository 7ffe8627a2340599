"""Real Claude Code conversations in `kvbus replay`, with and without the router's queue. Every figure is simulated."""

import argparse
import json
import tempfile
from pathlib import Path
from random import Random

from kvbus.base.lines import numbered_lines
from kvbus.replay.config import make_spec
from kvbus.replay.formats import LONGEST_LINE
from kvbus.replay.runner import replay

_CONVERSATIONS = 80
_TURNS = 40
_LONGEST_PAUSE = 300  # seconds
_ARRIVALS = 600  # seconds over which the conversations begin


def write_sample(source: Path, seed: int, path: Path) -> None:
    random = Random(seed)
    lines = [text for _, text in numbered_lines(source, LONGEST_LINE)]
    with path.open("w") as file:
        for line in random.sample(lines, _CONVERSATIONS):
            conversation = json.loads(line)
            start = random.uniform(0, _ARRIVALS)
            turns = [turn for turn in conversation["requests"] if turn.get("in")][:_TURNS]
            for turn in turns:
                turn.update(t=turn["t"] + start, think_time=min(turn.get("think_time") or 0, _LONGEST_PAUSE))
            print(json.dumps(conversation | {"requests": turns}), file=file)


def cells(trace: Path, workers: int, queue: str) -> list[str]:
    settings = {"seed": 11, "trace": str(trace), "policies": ["kv"], "workers": workers}
    settings |= {"traffic": {"wait_for_answers": True}, "selection": {"queue": queue}}
    result = replay(make_spec(settings))["kv"]
    summary = result.summary
    assert summary["completed"] == summary["requests"]
    longest = max(record["ttft_ms"] for record in result.records)
    return [f"{summary['reuse']:.1%}", f"{summary['e2e_mean_ms'] / 1000:.1f}", f"{longest / 1000:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Claude Code conversations, one on each line")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2], help="each draws another sample")
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 6, 8])
    options = parser.parse_args()
    print("| workers | `queue` | reuse | mean answer, s | longest TTFT, s |\n|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        samples = [Path(folder, f"{seed}.jsonl") for seed in options.seeds]
        for seed, sample in zip(options.seeds, samples, strict=True):
            write_sample(options.trace, seed, sample)
        for workers in options.workers:
            for queue in ("none", "auto"):
                columns = zip(*(cells(sample, workers, queue) for sample in samples), strict=True)
                print(f"| {workers} | `{queue}` | {' | '.join(map(' / '.join, columns))} |", flush=True)


if __name__ == "__main__":
    main()
