from kvbus.upstream.tokenizer.delays import Delays


def call(delays, url, now, seconds, size=1000, *, has_tokens=True):
    delays.end(delays.begin(url, size, now), now + seconds, has_tokens=has_tokens)


def test_an_engine_is_late_while_a_call_hangs_and_until_it_gives_tokens_quickly():
    delays = Delays()
    hanging = delays.begin("stuck", 1000, now=0)
    assert delays.delay("stuck", now=0.01) == 0 < 0.9 < delays.delay("stuck", now=1)
    assert not delays.is_worth_another_try("stuck", now=60)
    delays.end(hanging, now=2, has_tokens=False)
    assert [delays.is_worth_another_try("stuck", now) for now in (3, 6)] == [False, True]
    call(delays, "stuck", now=6, seconds=0.001, has_tokens=False)
    assert delays.delay("stuck", now=7) > 1.9
    call(delays, "stuck", now=12, seconds=0.001)
    assert delays.delay("stuck", now=13) == 0


def test_a_long_prompt_is_no_delay_and_nor_is_a_fleet_that_is_always_slow():
    delays = Delays()
    call(delays, "a", now=0, seconds=0.5, size=500_000)
    assert delays.delay("a", now=1) == 0
    for now in range(1, 30):
        call(delays, "a", now, seconds=0.5)
    assert delays.delay("a", now=31) == 0
