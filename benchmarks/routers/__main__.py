"""Puts each router in turn before the same real vLLM servers, and reports what they found cached."""

import argparse
import sys
from itertools import groupby, product

from benchmarks.routers.chats import WORKLOADS
from benchmarks.routers.fleet import start_fleet
from benchmarks.routers.report import Results, describe, tables
from benchmarks.routers.run import Unsupported, measure
from benchmarks.routers.setups import SETUPS
from harness import BUILD
from harness.network import require_isolation
from harness.processes import Processes, unwind_on_sigterm

LOGS = BUILD / "bench-routers"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench PART=routers", description=__doc__)
    parser.add_argument("--routers", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--requests", type=int, default=200, help="in each run")
    parser.add_argument("--engines", type=int, default=3)
    parser.add_argument("--blocks", type=int, default=64, help="in each engine's cache")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    sys.stdout.reconfigure(line_buffering=True)
    require_isolation()
    unwind_on_sigterm()
    results: Results = {}
    for weights, names in groupby(arguments.workloads, lambda name: WORKLOADS[name].weights):
        with Processes(LOGS / weights) as servers:
            engines = start_fleet(servers, weights, arguments.engines, arguments.blocks)
            for name, router in product(names, arguments.routers):
                runs = results.setdefault((router, name), [])
                for seed in arguments.seeds:
                    with Processes(LOGS / f"{name}-{router}") as processes:
                        SETUPS[router].start(processes, engines, weights)
                        try:
                            run = measure(SETUPS[router], engines, WORKLOADS[name], seed, arguments.requests)
                        except Unsupported as error:
                            print(f"{name}, {router}: cannot serve it: {error}")
                            runs.clear()
                            break
                    runs.append(run)
                    print(f"{name}, {router}, seed {seed}: {describe(run)}")
    print(f"\n{tables(results)}\nThe logs are in {LOGS}.")
    if not all(run.evicted for runs in results.values() for run in runs):
        sys.exit("Some runs evicted nothing. Give more --requests or fewer --blocks.")


if __name__ == "__main__":
    main()
