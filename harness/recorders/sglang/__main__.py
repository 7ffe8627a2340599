import argparse
from functools import partial
from pathlib import Path

from .cases import SILENT_SWA, SWA, UNIFIED
from .stand_ins import install_stand_ins


def main():
    parser = argparse.ArgumentParser(description="Run the cache tap in the SGLang that is on the path.")
    parser.add_argument("--out", type=Path, help="record into this folder")
    parser.add_argument("--time", action="store_true", help="measure what the tap adds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("names", nargs="*", help="run only these cases")
    args = parser.parse_args()

    install_stand_ins()
    import sglang

    from kvbus_sglang import tap
    from kvbus_sglang.releases import release_of

    from . import limits, recording, snapshots, timing

    release = release_of(sglang.__version__)
    if release < (0, 5, 11):
        tap.install()
    else:
        from sglang.srt.plugins import load_plugins

        load_plugins()
    if release < (0, 5, 16):
        from .swa import SwaEngine as Engine
    else:
        from .unified import UnifiedEngine as Engine

    cases = SILENT_SWA if release < (0, 5, 12) else SWA if release < (0, 5, 16) else UNIFIED
    for name, case in cases.items():
        if args.names and name not in args.names:
            continue
        make, title = partial(Engine, case.seeded(args.seed)), f"sglang-tap-{sglang.__version__}-{name}"
        if args.out:
            recording.record(make(), args.out / f"{title}.jsonl.gz")
        if args.out and cases is UNIFIED:
            snapshots.record(Engine, case.seeded(args.seed), args.out / f"sglang-snapshot-{name}.jsonl.gz")
        if args.time:
            timing.compare(make, Engine.cache_class, title)
        if args.time and cases is UNIFIED:
            timing.compare(make, Engine.cache_class, f"{title}, on its socket", on_socket=True)
    if args.out and not args.names:
        limits.check(Engine, release)


main()
