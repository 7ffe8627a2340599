"""Watches a pool, asks the scaler, and adds or drains engines."""

from statistics import fmean

from kvbus.replay.fleet.pool import Pool
from kvbus.replay.scaling import Observation, Scaler


class Autoscaler:
    """Resizes one pool at each scaling interval. It schedules itself on the pool's clock."""

    def __init__(self, pool: Pool, scaler: Scaler) -> None:
        self._pool, self._scaler = pool, scaler
        self._interval_ms = pool.spec.scaling.interval_s * 1000
        self._history: list[Observation] = []
        self._before = (0.0, 0.0, 0)
        pool.clock.after(self._interval_ms, self._tick)

    def _tick(self) -> None:
        pool = self._pool
        bounds, engine = pool.spec.scaling, pool.spec.engine
        present = [instance for instance in pool.instances if not instance.draining]
        up = sum(len(instance.engines) for instance in present)
        self._history.append(self._observe(up, len(present) * engine.ranks - up))
        workers = max(self._scaler.workers(self._history), bounds.min_workers)
        wanted = min(-(-workers // engine.ranks), bounds.max_workers // engine.ranks)
        for _ in range(wanted - len(present)):
            pool.clock.after(bounds.startup_s * 1000, pool.start, pool.add([engine.blocks] * engine.ranks))
        # Drain the engines that are not up first, and then the newest, whose caches are coldest.
        for instance in sorted(present, key=lambda instance: not instance.engines)[wanted:]:
            pool.drain(instance)
        pool.clock.after(self._interval_ms, self._tick)

    def _observe(self, workers: int, starting: int) -> Observation:
        pool, now = self._pool, self._pool.clock.now
        totals = pool.request_ms(), pool.token_intervals.total_ms, pool.token_intervals.tokens
        request_ms, gap_ms, tokens = (
            total - before for total, before in zip(totals, self._before, strict=True)
        )
        self._before = totals
        waits = pool.waits_ms + [now - request.sent_ms for request in pool.awaiting_prefill.values()]
        pool.waits_ms = []
        return Observation(
            seconds=now / 1000,
            role=pool.role,
            workers=workers,
            starting=starting,
            requests=request_ms / self._interval_ms,
            ttft_ms=fmean(waits) if waits and pool.role != "decode" else None,
            itl_ms=gap_ms / tokens if tokens else None,
        )
