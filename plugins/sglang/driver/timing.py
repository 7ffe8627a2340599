"""The CPU time that the tap adds to a cache's calls, beside the same requests without it."""

import gc
import time

from .workload import Workload

_CALLS = (
    "match_prefix", "insert", "evict", "evict_for_alloc", "checkpoint", "lock", "unlock", "inc_lock_ref",
    "dec_lock_ref", "take_events", "init_load_back", "ready_to_load_host_cache", "check_hicache_events",
)  # fmt: skip
_WARM_UP, _REQUESTS, _ROUNDS = 20, 150, 3


class _Timed:
    """An engine, and the time in its cache's own methods: not in the driver, the publisher or probes."""

    def __init__(self, engine):
        self.engine, self.seconds, self._inside = engine, 0.0, False
        self.tap = engine.cache.take_events.__self__  # or the cache itself, if it has none
        for name in _CALLS:
            if hasattr(engine.cache, name):
                setattr(engine.cache, name, self._timed(getattr(engine.cache, name)))

    def _timed(self, method):
        def call(*args, **kwargs):
            if self._inside:
                return method(*args, **kwargs)
            self._inside, start = True, time.thread_time()
            result = method(*args, **kwargs)
            self.seconds, self._inside = self.seconds + time.thread_time() - start, False
            return result

        return call

    def serve(self, request):
        self.seconds = 0.0
        for _ in self.engine.serve(*request):
            self.engine.cache.take_events()
        return self.seconds


def _round(make_engine):
    """The two take each request in turn, so that other work on the machine slows both alike."""
    tapped = _Timed(make_engine())
    kind, case = type(tapped.engine.cache), tapped.engine.case
    tapping, kind.__init__ = kind.__init__, kind.__init__.__wrapped__
    plain = _Timed(make_engine())
    kind.__init__ = tapping

    workload, pair, seconds = Workload(case), [plain, tapped], {plain: [], tapped: []}
    gc.disable()  # a collection would land on whichever happened to be running
    for _ in range(_WARM_UP + _REQUESTS):
        request = workload.next_served()
        pair.reverse()
        for timed in pair:
            seconds[timed].append(timed.serve(request))
    gc.enable()
    if tapped.tap.off:
        raise SystemExit(f"the tap switched itself off: {tapped.tap.off}")
    plain.engine.close()
    tapped.engine.close()
    return seconds[plain][_WARM_UP:], seconds[tapped][_WARM_UP:]


def compare(make_engine, name):
    """Each request counts with its least time in any round, as one interruption outweighs the tap."""
    rounds = [_round(make_engine) for _ in range(_ROUNDS)]
    without, tapped = (sum(map(min, *times)) / _REQUESTS * 1e6 for times in zip(*rounds, strict=True))
    added = tapped - without
    print(f"{name}: {without:.0f} µs a request; the tap adds {added:.0f} µs, or {added / without:.0%}")
