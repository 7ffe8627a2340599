from random import Random

import pytest

from kvbus.selection import Request
from support.selecting import selector


def seconds_booked(rate, **settings):
    """Serve prompts at this many tokens a second, with noise, and return for how long one more stays booked."""
    made, random, now = selector(**settings), Random(1), 0.0
    for number in range(200):
        tokens = random.randrange(100, 20_000)
        made.reserve(Request(str(number), tokens), now)
        now += random.uniform(0.02, 0.06) + tokens / rate
        made.prefill_complete(str(number), now)
        made.release(str(number), now)
    made.reserve(Request("last", 100_000, streamed=False), now, "a")
    waits = (seconds / 10 for seconds in range(1000))
    return next(wait for wait in waits if not made.loads(now + wait)["a"].prefill_tokens)


@pytest.mark.parametrize("rate", [2_000, 80_000])
def test_the_end_of_an_unseen_prefill_follows_the_speed_that_is_learned(rate):
    assert seconds_booked(rate) == pytest.approx(100_000 / rate, rel=0.1)


def test_the_settings_override_what_is_learned():
    given = {"prefill_tokens_per_second": 0, "unstreamed_tokens_per_second": 10_000}
    assert seconds_booked(80_000, **given) == pytest.approx(10, abs=0.1)
