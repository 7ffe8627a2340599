"""When a source is polled, with the time given by the test."""

import pytest

from kvbus.bridge.sources.poll_pacing import PollPacer
from kvbus.plugin import PollSource, PollWait

SHORT, LONG = PollWait(2.0), PollWait(4.0, pause=3.0)


def pacer(wait=None):
    return PollPacer(PollSource("http://engine", wait=wait, known_waits=(SHORT, LONG)))


def test_it_polls_often_under_traffic_and_seldom_when_idle():
    paced = pacer()
    assert paced.answered(0.001, False, 100.0) >= 0.5
    assert paced.answered(0.001, True, 101.0) == 0
    assert all(0 < paced.answered(0.001, False, 101.0 + quiet) <= 0.05 for quiet in (0, 0.5, 2, 4.9))
    assert paced.answered(0.001, False, 107.0) >= 0.5


@pytest.mark.parametrize("expected", [None, SHORT, LONG])
@pytest.mark.parametrize(("took", "pause", "idle"), [(0.01, 0.5, 0), (2.1, 0, 2), (4.1, 3, 4)])
def test_an_empty_answer_corrects_what_was_expected(expected, took, pause, idle):
    paced = pacer(expected)
    assert (paced.answered(took, False, 10.0), paced.wait.idle) == (pause, idle)
    assert paced.overdue_after > took


def test_a_long_answer_with_events_is_followed_at_once_and_teaches_nothing():
    paced = pacer(SHORT)
    assert (paced.answered(60.0, True, 100.0), paced.wait) == (0, SHORT)


def test_a_busy_engine_of_unknown_release_is_allowed_the_shortest_wait():
    paced = pacer()
    paced.answered(2.2, True, 10.0)
    assert paced.overdue_after == pacer(SHORT).overdue_after


@pytest.mark.parametrize(("took", "overdue_after"), [(2.0, 2.5), (60.0, 3.0)])
def test_with_no_known_waits_a_busy_engine_is_allowed_its_own_wait_up_to_a_limit(took, overdue_after):
    paced = PollPacer(PollSource("http://engine"))
    paced.answered(took, True, 100.0)
    assert paced.overdue_after == overdue_after


def test_one_slow_answer_from_a_prompt_engine_teaches_nothing():
    paced = pacer()
    paced.answered(0.01, True, 1.0)
    assert (paced.answered(4.0, False, 5.0), paced.wait.idle) == (0.05, 0)


def test_with_no_known_waits_it_learns_the_idle_time():
    paced = PollPacer(PollSource("http://engine"))
    paced.answered(3.0, False, 10.0)
    assert 3.0 < paced.overdue_after < 4.0
