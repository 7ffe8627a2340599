from kvbus.bridge.events.pacing import Pacing


def flush_times(size, gap):
    """When flushes happen in one second, if there is a change to publish `gap` seconds after each."""
    pacing, now, times = Pacing(), 0.0, []
    while now < 1:
        now += pacing.delay(now)
        pacing.handled(size, now)
        times.append(now)
        now += gap
    return times


def test_occasional_changes_and_large_ones_never_wait():
    assert len(flush_times(100, gap=1 / 128)) == 128
    assert len(flush_times(10_000, gap=1 / 8192)) == 8192


def test_a_trickle_of_small_changes_is_gathered_after_a_short_burst():
    times = flush_times(100, gap=1 / 8192)
    assert times[3] == 3 / 8192
    assert 195 < len(times) < 210
