from msgspec.structs import replace

from kvbus.router.observers.predictions import Comparison, HitReports
from kvbus.stream.messages import Description


def test_a_part_block_is_no_drift():
    verdicts = [Comparison(100, 32, 32, 100, cached).verdict for cached in (0, 32, 63, 64)]
    assert verdicts == ["too_high", "agrees", "agrees", "too_low"]


def test_a_drift_gives_the_workers_own_reason():
    worker = Description(
        engine="e",
        model="m",
        fingerprint="",
        state="live",
        accuracy="exact",
        block_size=16,
        reasons=("it joined late",),
    )
    low, bounded = Comparison(100, 0, 16, 100, 64), replace(worker, accuracy="at_least")
    assert low.explain("live", bounded).endswith("the worker says why: it joined late")
    assert "the index was stale" in low.explain("live", worker)


def test_a_missing_hit_is_a_drift_only_if_the_engine_still_reports_hits():
    reports, hit, missed = HitReports(), Comparison(100, 64, 16, 100, 64), Comparison(100, 64, 16, 100, 0)
    assert reports.settle(missed, reported=False) == []
    assert reports.settle(hit, reported=True) == [hit]
    assert reports.settle(missed, reported=False) == []
    assert reports.settle(hit, reported=True) == [missed, hit]
    assert not any(reports.settle(missed, reported=False) for _ in range(100))
    assert reports.settle(hit, reported=True) == [hit]
