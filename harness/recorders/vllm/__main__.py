"""Writes one recording for each layout and seed."""

import argparse
from pathlib import Path

from harness.recorders.vllm.layouts import LAYOUTS, resized
from harness.recordings import write_recording

parser = argparse.ArgumentParser(prog="make record PART=vllm", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=f"all by default: {', '.join(LAYOUTS)}")
parser.add_argument("--seeds", type=int, nargs="+", default=[1])
parser.add_argument(
    "--resize", action="store_true", help="let each seed pick other block, window and pool sizes"
)
arguments = parser.parse_args()
if unknown := set(arguments.layouts) - set(LAYOUTS):
    parser.error(f"there is no layout {min(unknown)!r}; --help lists them")

from harness.recorders.vllm.recording import Recorder  # noqa: E402 (importing vLLM takes many seconds)

for seed in arguments.seeds:
    for name in arguments.layouts or LAYOUTS:
        layout = resized(LAYOUTS[name], seed) if arguments.resize else LAYOUTS[name]
        recorder = Recorder(name, layout, seed)
        path = arguments.folder / f"vllm-{name}-{seed}.jsonl.gz"
        write_recording(path, recorder.header(), recorder.record())
        print(path, flush=True)
