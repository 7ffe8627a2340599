"""The load that the selector has not booked, or cannot see end."""

from kvbus import EngineLoad
from kvbus.selection import Load, Request
from support.selecting import Watcher, seen_on_a, selector


def test_a_report_counts_no_request_twice_and_misses_no_newer_one():
    made = selector(Watcher())
    for name in "12":
        made.reserve(Request(name, 100), 1, "a")
    made.report("a", 2, EngineLoad(running=2))
    assert seen_on_a(made, 2).requests == 2
    made.release("1", 3.5)
    made.reserve(Request("3", 100), 3.6, "a")
    made.reserve(Request("4", 100), 3.7, "a")
    made.report("a", 3, EngineLoad(running=4, waiting=1))  # it comes late, and three are not this router's
    assert 3 + 2 < seen_on_a(made, 3.8).requests < 3 + 3
    assert seen_on_a(made, 14).requests == 3


def test_another_routers_bookings_count_once_and_end_when_it_goes_silent():
    made = selector(Watcher())
    made.report_bookings("a", "other", Load(2, 5000, 9000, draining=False), 1)
    made.report("a", 2, EngineLoad(running=2))
    seen = seen_on_a(made, 2)
    assert (seen.requests, seen.prefill_tokens, seen.decode_tokens) == (2, 5000, 9000)
    assert (made.loads(2)["a"].requests, made.changed_loads(2)) == (0, {})
    assert seen_on_a(made, 4.1).requests == 0


def test_an_unstreamed_request_stops_counting_as_prefill_and_stays_booked():
    made = selector(unstreamed_tokens_per_second=1000)
    made.reserve(Request("whole", 2000, streamed=False), 0, "a")
    made.reserve(Request("streamed", 500), 0, "b")
    assert made.loads(1.9)["a"].prefill_tokens == 2000
    assert made.loads(2.1) == {
        "a": Load(1, 0, 2000, False),
        "b": Load(1, 500, 500, False),
        "c": Load(0, 0, 0, False),
    }
