"""Every policy under five loads, simulated: python -m benchmarks.replay_policies TRACE OTHER_TRACE"""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

from kvbus.replay.config import make_spec
from kvbus.replay.runner import replay
from kvbus.selection.policy import BUILT_IN

_ROW = (
    "{reuse:.1%} | {ttft_mean_ms:,.0f} | {ttft_p99_ms:,.0f} | {itl_mean_ms:.2f} | {itl_p99_ms:.1f} | "
    "{e2e_mean_ms:,.0f} | {load_imbalance:.2f}"
)


def write_hot_prefix(path: Path) -> None:
    """Twenty requests a second, nine in ten of which begin with the same 16,384 tokens."""
    random, at_ms = Random(1), 0.0
    with path.open("w") as file:
        for n in range(4000):
            at_ms += random.expovariate(20) * 1000
            own = [100 * (n + 1) + chunk for chunk in range(random.randint(1, 4))]
            ids = [*range(32), *own] if random.random() < 0.9 else own
            row = {"input_length": 512 * len(ids), "output_length": random.randint(20, 400), "hash_ids": ids}
            print(json.dumps({"timestamp": round(at_ms), **row}), file=file)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("give two Mooncake traces: make bench-policies TRACE=conversation OTHER_TRACE=synthetic")
    trace, other = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        write_hot_prefix(hot := Path(folder, "hot.jsonl"))
        loads = {
            "conversation": {"trace": trace},
            "synthetic": {"trace": other},
            "3x the rate": {"trace": trace, "traffic": {"speedup": 3}},
            "4 prefill + 4 decode": {"trace": trace, "prefill_workers": 4, "decode_workers": 4},
            "one hot prefix": {"trace": str(hot)},
        }
        print("| load | policy | reuse | TTFT mean | p99 | inter-token mean | p99 | end to end | imbalance |")
        print("|---|---|" + "--:|" * 7)
        for load, settings in loads.items():
            for policy, result in replay(
                make_spec({"seed": 11, "policies": [*BUILT_IN], **settings})
            ).items():
                print(f"| {load} | `{policy}` | {_ROW.format_map(result.summary)} |", flush=True)


if __name__ == "__main__":
    main()
