"""The CPU time that the tap adds to a cache's calls, beside the same requests without it."""

import gc
import time
from itertools import cycle, islice, permutations
from unittest.mock import patch

from .cases import next_request
from .snapshots import tap_of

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


def _round(makers):
    """The caches take each request in turn, so that other work on the machine slows them all alike."""
    caches = [_Timed(make()) for make in makers]
    traffic = caches[0].engine.case.traffic()
    seconds = {timed: [] for timed in caches}
    orders = cycle(permutations(caches))  # whichever goes first warms the CPU's caches for the others
    gc.disable()  # a collection would land on whichever happened to be running
    for order in islice(orders, _WARM_UP + _REQUESTS):
        request = next_request(traffic)
        for timed in order:
            seconds[timed].append(timed.serve(request))
    gc.enable()
    for timed in caches:
        if off := getattr(timed.tap, "off", None):
            raise SystemExit(f"the tap switched itself off: {off}")
    for timed in reversed(caches):
        timed.engine.close()
    return [seconds[timed][_WARM_UP:] for timed in caches]


def compare(make_engine, kind, name, *, on_socket=False):
    """The cache without the tap has SGLang's own events on. With `on_socket`, the other has only the tap's socket."""

    def make_untapped():
        with patch.object(kind, "__init__", kind.__init__.__wrapped__):
            return make_engine()

    def make_with_socket():
        engine = make_untapped()
        engine.cache.take_events = tap_of(engine, is_shared=False).publish
        return engine

    rounds = [_round([make_untapped, make_with_socket if on_socket else make_engine]) for _ in range(_ROUNDS)]
    # Each request counts with its least time in any round, as one interruption outweighs the tap.
    without, tapped = (sum(map(min, *times)) / _REQUESTS * 1e6 for times in zip(*rounds, strict=True))
    added = tapped - without
    print(f"{name}: {without:.0f} µs a request; the tap adds {added:.0f} µs, or {added / without:.1%}")
