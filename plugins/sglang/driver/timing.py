"""The CPU time that the tap adds to a cache's calls, beside the same requests without it."""

import gc
import statistics
import time

from .workload import Workload

_CALLS = (
    "match_prefix", "insert", "evict", "evict_for_alloc", "checkpoint", "lock", "unlock", "inc_lock_ref",
    "dec_lock_ref", "take_events",
)  # fmt: skip
_ROUNDS = 5


def _seconds(engine):
    """In the cache's own methods alone: not in the driver, the publisher or probes."""
    spent, inside = 0.0, False

    def timed(method):
        def call(*args, **kwargs):
            nonlocal spent, inside
            if inside:
                return method(*args, **kwargs)
            inside, start = True, time.thread_time()
            result = method(*args, **kwargs)
            spent, inside = spent + time.thread_time() - start, False
            return result

        return call

    for name in _CALLS:
        if hasattr(engine.cache, name):
            setattr(engine.cache, name, timed(getattr(engine.cache, name)))
    workload = Workload(engine.case)
    gc.collect()
    for _ in range(engine.case.requests):
        for _ in engine.serve(*workload.next_served()):
            engine.cache.take_events()
    engine.close()
    return spent


def compare(make_engine, name):
    pairs = []
    for _ in range(_ROUNDS):
        engine = make_engine()
        kind, requests = type(engine.cache), engine.case.requests
        tapped, tapping = _seconds(engine), kind.__init__
        kind.__init__ = tapping.__wrapped__
        pairs.append((_seconds(make_engine()), tapped))
        kind.__init__ = tapping
    plain = statistics.median(plain for plain, _ in pairs) / requests * 1e6
    added = statistics.median(tapped / plain - 1 for plain, tapped in pairs)
    print(f"{name}: {plain:.0f} µs a request without the tap; it adds {added * plain:.0f} µs, or {added:.0%}")
