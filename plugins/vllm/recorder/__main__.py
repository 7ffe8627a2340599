"""Writes one recording for each layout and seed."""

import argparse
import gzip
import json
from pathlib import Path

from recorder.layouts import LAYOUTS, resized

parser = argparse.ArgumentParser(prog="python -m recorder", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=f"all by default: {', '.join(LAYOUTS)}")
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument(
    "--resize", action="store_true", help="let each seed pick other block, window and pool sizes"
)
arguments = parser.parse_args()
if unknown := set(arguments.layouts) - set(LAYOUTS):
    parser.error(f"there is no layout {min(unknown)!r}; --help lists them")

from recorder.recording import Recorder  # noqa: E402 (importing vLLM takes many seconds)

arguments.folder.mkdir(parents=True, exist_ok=True)
for seed in arguments.seeds:
    for name in arguments.layouts or LAYOUTS:
        layout = resized(LAYOUTS[name], seed) if arguments.resize else LAYOUTS[name]
        text = "".join(
            json.dumps(line, separators=(",", ":")) + "\n" for line in Recorder(name, layout, seed).record()
        )
        path = arguments.folder / f"vllm-{name}-{seed}.jsonl.gz"
        path.write_bytes(gzip.compress(text.encode(), mtime=0))
        print(path, flush=True)
