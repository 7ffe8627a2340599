"""Simulates skipping the hand-off at each `decode_tail_tokens`: make bench PART=hand_off TRACE=FILE"""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from random import Random

from benchmarks.policies.loads import Load, Row
from kvbus.replay.config import make_spec
from kvbus.replay.runner import replay

THRESHOLDS = (0, 256, 512, 1024, 2048, 8192)
_CHUNK = 16
_FLEET = {"prefill_workers": 2, "decode_workers": 6}


def chats(
    seed: int, *, number: int, per_second: float, system: int, turns: int
) -> Callable[[], Iterator[Row]]:
    """Chats under one system prompt. A turn adds the last answer and a message, mostly short and at times long."""

    def rows() -> Iterator[Row]:
        random, ids, start_ms = Random(seed), count(), 0.0
        shared = [next(ids) for _ in range(system // _CHUNK)]
        for _ in range(number):
            at_ms = start_ms = start_ms + random.expovariate(per_second) * 1000
            history, output = shared, 0
            for _ in range(turns):
                added = output + min(round(random.lognormvariate(4.5, 1.5)), 8000)
                history = [*history, *(next(ids) for _ in range(added // _CHUNK + 1))]
                output = random.randint(20, 300)
                length = {"input_length": _CHUNK * len(history), "output_length": output}
                yield {"timestamp": round(at_ms), "hash_ids": history, **length}
                at_ms += 20 * output + random.expovariate(1 / 8) * 1000

    return rows


_CHATS = _FLEET | {"traffic": {"trace_block_size": _CHUNK}}
LOADS = {
    "light chats": Load(chats(1, number=150, per_second=0.5, system=2048, turns=8), _CHATS),
    "heavy chats": Load(chats(2, number=400, per_second=8, system=2048, turns=8), _CHATS),
    "questions under a long prompt": Load(chats(3, number=2000, per_second=40, system=8192, turns=1), _CHATS),
    "conversation trace": Load("conversation", {"prefill_workers": 4, "decode_workers": 4}),
}


def main(conversation: Path, folder: Path) -> None:
    print("| `decode_tail_tokens` | " + " | ".join(LOADS) + " |\n|--:|" + "--:|" * len(LOADS))
    traces = [
        conversation if isinstance(load.trace, str) else load.write(folder / f"{number}.jsonl")
        for number, load in enumerate(LOADS.values())
    ]
    for threshold in THRESHOLDS:
        cells = []
        for trace, load in zip(traces, LOADS.values(), strict=True):
            given = {"seed": 11, "trace": str(trace), "policies": ["kv"], **load.settings}
            spec = make_spec(given | {"selection": {"decode_tail_tokens": threshold}})
            figures = replay(spec, records=False)["kv"].summary
            cell = "{skipped_hand_offs:.0%}, {ttft_mean_ms:.1f}, {itl_p99_ms:.1f}, {e2e_mean_ms:.0f}"
            cells.append(cell.format_map(figures))
        print(f"| {threshold} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("give Mooncake's conversation trace: make bench PART=hand_off TRACE=FILE")
    gc.set_threshold(100_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
