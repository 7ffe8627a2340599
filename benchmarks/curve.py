"""Compares the report's curve, from one replay, with a replay at each of its sizes. Every figure is simulated."""

import argparse
import gc

from msgspec.structs import asdict

from kvbus.analytics.report import SCALES
from kvbus.replay import runner
from kvbus.replay.config import make_spec
from kvbus.replay.fleet.simulation import Simulation
from kvbus.sim.spec import Timing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument(
        "--blocks", type=int, default=16_384, help="of 64 tokens, in each worker at today's size"
    )
    parser.add_argument("--scales", type=float, nargs="+", choices=SCALES, default=SCALES)
    parser.add_argument("--wait-for-answers", action="store_true")
    parser.add_argument(
        "--faster", type=float, default=1, help="engines this many times as fast, so that no queue forms"
    )
    parser.add_argument("--queue", default="auto", help="the routers' `selection.queue`")
    given = parser.parse_args()
    gc.disable()

    def spec_at(scale):
        engine = {"blocks": round(given.blocks * scale)}
        table = {
            "trace": given.trace,
            "policies": "kv",
            "seed": 11,
            "workers": given.workers,
            "engine": engine,
        }
        table["selection"] = {"queue": given.queue}
        table["timing"] = {key: ms / given.faster for key, ms in asdict(Timing()).items()}
        return make_spec(table | {"traffic": {"wait_for_answers": given.wait_for_answers}})

    def report_at(scale):
        spec = spec_at(scale)
        return Simulation(spec, trace, spec.policies["kv"]).run().accounts.report()

    trace = runner.load(spec_at(1))
    today = report_at(1)
    print("| size | tokens | curve | replay | difference, points |\n|--:|--:|--:|--:|--:|")
    largest = 0.0
    for point in (point for point in today.curve if point.scale in given.scales):
        replayed = today if point.scale == 1 else report_at(point.scale)
        rate = replayed.cached_tokens / replayed.prompt_tokens
        points = 100 * (point.hit_rate - rate)
        largest = max(largest, abs(points))
        print(
            f"| {point.scale:g} | {point.capacity_tokens:,} | {point.hit_rate:.1%} | {rate:.1%} | {points:+.1f} |",
            flush=True,
        )
        if replayed.requests < today.requests:
            print(
                f"{today.requests - replayed.requests} requests were too long for that size; raise --blocks"
            )
        gc.collect()
    print(f"\nThe largest difference is {largest:.1f} points.")


if __name__ == "__main__":
    main()
