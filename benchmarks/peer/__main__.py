import argparse
import sys
from pathlib import Path

from benchmarks.peer import accuracy, growth, in_process, scale_out, services
from benchmarks.peer.report import Report
from benchmarks.peer.systems import DYNAMO, LOGS
from harness.network import require_isolation
from harness.processes import unwind_on_sigterm

PARTS = {
    "match": in_process.measure,
    "ingest": services.ingest,
    "layouts": services.other_layouts,
    "decode": services.one_block_frames,
    "delay": services.delay,
    "growth": growth.measure,
    "scale": scale_out.measure,
    "accuracy": accuracy.measure,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.peer")
parser.add_argument("trace", nargs="?", type=Path, help="Mooncake JSON Lines; without one, a generated load")
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if arguments.trace and not arguments.trace.is_file():
    parser.error(f"{arguments.trace} is not a file")

require_isolation()  # Dynamo's indexer listens on every interface
unwind_on_sigterm()
LOGS.mkdir(exist_ok=True)
sys.path.append(str(DYNAMO))
report = Report(arguments.trace, arguments.rounds)
try:
    for name in arguments.only:
        print(f"measuring {name}", file=sys.stderr)
        PARTS[name](report)
finally:
    report.show()
