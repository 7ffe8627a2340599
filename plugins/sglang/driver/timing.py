"""The CPU time that the tap adds to a cache's calls, beside the same requests without it."""

import gc
import time

from .workload import Workload

_CALLS = (
    "match_prefix", "insert", "evict", "evict_for_alloc", "checkpoint", "lock", "unlock", "inc_lock_ref",
    "dec_lock_ref", "take_events",
)  # fmt: skip
_WARM_UP, _REQUESTS = 20, 150


class _Timed:
    """An engine, and the time in its cache's own methods: not in the driver, the publisher or probes."""

    def __init__(self, engine):
        self.engine, self.seconds, self._inside = engine, 0.0, False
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
        for _ in self.engine.serve(*request):
            self.engine.cache.take_events()


def compare(make_engine, name):
    """The two take each request in turn, so that other work on the machine slows both alike."""
    tapped = _Timed(make_engine())
    kind, case = type(tapped.engine.cache), tapped.engine.case
    tapping, kind.__init__ = kind.__init__, kind.__init__.__wrapped__
    plain = _Timed(make_engine())
    kind.__init__ = tapping

    workload, pair = Workload(case), [plain, tapped]
    gc.disable()  # a collection would land on whichever happened to be running
    for number in range(_WARM_UP + _REQUESTS):
        if number == _WARM_UP:
            plain.seconds = tapped.seconds = 0.0
        request = workload.next_served()
        pair.reverse()
        for timed in pair:
            timed.serve(request)
    gc.enable()
    plain.engine.close()
    tapped.engine.close()
    without, added = plain.seconds / _REQUESTS * 1e6, tapped.seconds / plain.seconds - 1
    print(f"{name}: {without:.0f} µs a request; the tap adds {added * without:.0f} µs, or {added:.0%}")
