"""Puts each router before a fleet of Dynamo's mock engines, and compares how fast the answers come."""

import argparse
import itertools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.routers import report
from benchmarks.routers.setups import NAMES, Setup
from benchmarks.routers.workloads import LOADS
from harness import BUILD

_RESULTS = BUILD / "bench-routers"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversation", nargs="?", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("synthetic", nargs="?", type=Path, help="Mooncake's synthetic trace")
    parser.add_argument(
        "--workloads", nargs="+", choices=LOADS, help="by default, agents and each trace given"
    )
    parser.add_argument("--loads", nargs="+", choices=LOADS["agents"], default=list(LOADS["agents"]))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument(
        "--routers", nargs="+", default=NAMES, help="each is a name or a `kvbus` program, with any flags"
    )
    parser.add_argument("--seconds", type=float, default=150, help="the length of a run")
    parser.add_argument("--at-once", type=int, default=9, help="runs side by side")
    parser.add_argument("--reuse", action="store_true", help=f"do not repeat the runs that are in {_RESULTS}")
    options = parser.parse_args()
    possible = [name for name in LOADS if name == "agents" or getattr(options, name)]
    options.workloads = options.workloads or possible
    if missing := set(options.workloads) - set(possible):
        parser.error(f"{missing.pop()} needs its trace; give TRACE and OTHER_TRACE")
    for router in options.routers:
        try:
            Setup(router)
        except ValueError:
            parser.error(f"{router!r} is no router; give one of {', '.join(NAMES)}, or the path of a `kvbus`")
    return options


def _run(options: argparse.Namespace, run: dict) -> dict | None:
    folder = _RESULTS / re.sub(r"[^\w=-]+", "_", " ".join(map(str, run.values())))
    result = folder / "records.json"
    if not (options.reuse and result.exists()):
        result.unlink(missing_ok=True)
        trace = getattr(options, run["workload"], None)
        asked = json.dumps(run | {"trace": trace and str(trace)})
        isolated = [sys.executable, "-m", "harness.network"]
        command = [*isolated, sys.executable, "-m", "benchmarks.routers.run", asked, folder]
        # In one session, the runs would share one slice of the processor, and delay each other.
        subprocess.run(command, check=False, start_new_session=True)
    print(f"{'done' if result.exists() else 'FAILED'}: {folder}", file=sys.stderr, flush=True)
    return json.loads(result.read_text()) if result.exists() else None


def main() -> None:
    options = _options()
    grid = itertools.product(
        options.seeds, options.loads, options.workloads, options.routers, [options.seconds]
    )
    plan = [dict(zip(("seed", "load", "workload", "router", "seconds"), each, strict=True)) for each in grid]
    with ThreadPoolExecutor(options.at_once) as pool:
        runs = list(filter(None, pool.map(partial(_run, options), plan)))
    if runs:
        print(report.tables(runs), report.doubts(runs), sep="\n\n")
    if len(runs) < len(plan):
        sys.exit(f"some runs did not finish; see their logs in {_RESULTS}")


if __name__ == "__main__":
    main()
