"""Puts each router in turn before the same real vLLM servers, and reports what they found cached."""

import argparse
import signal
import sys
from itertools import groupby, product
from pathlib import Path

from live.servers import BUILD, Processes

from benchmarks.routers.chats import WORKLOADS
from benchmarks.routers.fleet import start_fleet
from benchmarks.routers.report import Results, describe, tables
from benchmarks.routers.run import Unsupported, measure
from benchmarks.routers.setups import SETUPS


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-routers", description=__doc__)
    parser.add_argument("environment", type=Path, help="the virtual environment that has vLLM")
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
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
    results: Results = {}
    for weights, names in groupby(arguments.workloads, lambda name: WORKLOADS[name].weights):
        with Processes(f"routers-{weights}", arguments.environment.absolute()) as servers:
            engines = start_fleet(servers, weights, arguments.engines, arguments.blocks)
            for name, router in product(names, arguments.routers):
                runs = results.setdefault((router, name), [])
                for seed in arguments.seeds:
                    with Processes(f"routers-{name}-{router}", None) as processes:
                        SETUPS[router].start(processes, engines, weights)
                        try:
                            run = measure(SETUPS[router], engines, WORKLOADS[name], seed, arguments.requests)
                        except Unsupported as error:
                            print(f"{name}, {router}: cannot serve it: {error}")
                            runs.clear()
                            break
                    runs.append(run)
                    print(f"{name}, {router}, seed {seed}: {describe(run)}")
    print(f"\n{tables(results)}\nThe logs are in {BUILD}.")
    if not all(run.evicted for runs in results.values() for run in runs):
        sys.exit("Some runs evicted nothing. Give more --requests or fewer --blocks.")


if __name__ == "__main__":
    main()
