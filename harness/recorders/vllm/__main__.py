"""Writes one recording for each layout and seed."""

import argparse
import os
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
parser.add_argument("--tap", action="store_true", help="record the tap, and not vLLM's own events")
arguments = parser.parse_args()
if unknown := set(arguments.layouts) - set(LAYOUTS):
    parser.error(f"there is no layout {min(unknown)!r}; --help lists them")

# vLLM loads a plugin that it finds on the path as soon as it reads a model's config.
os.environ["VLLM_PLUGINS"] = "kvbus" if arguments.tap else ""

# Importing vLLM takes many seconds.
import vllm.plugins  # noqa: E402

from harness.recorders.vllm.recording import Recorder  # noqa: E402

vllm.plugins.load_general_plugins()
release = vllm.__version_tuple__[1]

for seed in arguments.seeds:
    for name in arguments.layouts or [name for name, each in LAYOUTS.items() if each.since <= release]:
        layout = resized(LAYOUTS[name], seed) if arguments.resize else LAYOUTS[name]
        recorder = Recorder(name, layout, seed, tap=arguments.tap)
        path = arguments.folder / f"vllm-{name}-{seed}.jsonl.gz"
        write_recording(path, recorder.header(), recorder.record())
        print(path, flush=True)
