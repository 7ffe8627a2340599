import argparse
from functools import partial
from pathlib import Path

from .stand_ins import install_stand_ins
from .workload import Case

_SMALL = {"page_size": 1, "window": 31, "pool": 1200, "swa_pool": 420, "turn": 24, "chunk": 48}
_SCOPED = {"scoped": True, "flushes": 1}
_STATE = _SMALL | {"window": 0, "states": 16, "requests": 80}
_TIERED = {"pool": 2048, "requests": 120}
UNIFIED = {
    "rust": Case(flushes=1),
    "rust-page1": Case(**_SMALL, **_SCOPED, requests=80, event_format="dynamo"),
    "rust-page1-default": Case(**_SMALL, **_SCOPED, requests=80),
    "rust-eagle": Case(**_SCOPED, eagle=True, window=63, requests=80),
    "python": Case(**_SCOPED, tree_core="python", window=65, requests=80),
    "python-page1": Case(**_SMALL, tree_core="python", eagle=True, requests=80),
    "rust-state": Case(**_STATE, flushes=1),
    "rust-state-scopes": Case(**_STATE, **_SCOPED, event_format="dynamo"),
    "python-state": Case(**_STATE, **_SCOPED, tree_core="python"),
    "rust-window-state": Case(**_SMALL, **_SCOPED, states=24, requests=80),
    "rust-window-state-hicache": Case(**_SMALL, states=16, requests=80, hicache="write_through"),
    "rust-hicache": Case(**_TIERED, hicache="write_through", flushes=1),
    "rust-hicache-page1": Case(**_SMALL, **_SCOPED, hicache="write_back", event_format="dynamo"),
    "python-hicache": Case(**_TIERED, **_SCOPED, tree_core="python", hicache="write_through_selective"),
    "rust-state-hicache": Case(**_STATE, **_SCOPED, hicache="write_through"),
    "python-state-hicache": Case(**_STATE, tree_core="python", hicache="write_back"),
}
SWA = {"paged": Case(flushes=1, requests=50), "page1": Case(**_SMALL, eagle=True, requests=50)}
SILENT_SWA = SWA | {"scopes": Case(**_SCOPED, eagle=True, window=65, requests=80)}


def main():
    parser = argparse.ArgumentParser(description="Run the cache tap in the SGLang that is on the path.")
    parser.add_argument("--out", type=Path, help="record into this folder")
    parser.add_argument("--time", action="store_true", help="measure what the tap adds")
    parser.add_argument("--beside", type=Path, help="also time the tap of the kvbus_sglang in this folder")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("names", nargs="*", help="run only these cases")
    args = parser.parse_args()

    install_stand_ins()
    import sglang

    from kvbus_sglang import tap
    from kvbus_sglang.releases import release_of

    from . import limits, recording, timing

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

    earlier = args.beside and timing.tap_from(args.beside.absolute(), Engine.cache_class)
    cases = SILENT_SWA if release < (0, 5, 12) else SWA if release < (0, 5, 16) else UNIFIED
    for name, case in cases.items():
        if args.names and name not in args.names:
            continue
        make, title = partial(Engine, case.seeded(args.seed)), f"sglang-tap-{sglang.__version__}-{name}"
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            recording.record(make(), args.out / f"{title}.jsonl.gz")
        if args.time:
            # The first release's tap covers neither recurrent state nor HiCache.
            comparable = not (case.states or case.hicache)
            timing.compare(make, Engine.cache_class, title, earlier if comparable else None)
    if args.out and not args.names:
        limits.check(Engine, release)


main()
