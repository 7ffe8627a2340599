"""The conversations that the selector remembers."""

import pytest
from msgspec.structs import replace

from kvbus.selection import Request
from support.selecting import SYSTEM, prompt, selector, serve

LATER_TURNS = {
    "hashes": (
        prompt(SYSTEM),
        prompt([*SYSTEM[:-70], *[7] * 500]),
    ),  # the template has changed the last tokens
    "turns": (Request("r", 3000, turns=[b"1", b"2"]), Request("r", 4000, turns=[b"1", b"2", b"3", b"4"])),
    "session": (Request("r", 3000, session="s"), Request("r", 4000, session="s")),
}


def stays(made, later, now=60):
    return {made.select(later, now).worker for _ in range(3)} == {"b"}


@pytest.mark.parametrize(("first", "later"), LATER_TURNS.values(), ids=LATER_TURNS)
class TestConversations:
    def test_it_stays_and_that_is_no_answer_of_the_index(self, first, later):
        serve(made := selector(accuracy="at_least"), first, 0, "b")
        choice = made.select(later, 600)
        assert stays(made, later, 600)
        assert choice.cached_tokens == 0 < 2900 < choice.guessed_tokens

    def test_a_cleared_worker_is_forgotten(self, first, later):
        serve(made := selector(accuracy="at_least"), first, 0, "b")
        made.forget("b")
        assert not stays(made, later, 0)

    def test_a_failed_request_is_forgotten(self, first, later):
        (made := selector(accuracy="at_least")).reserve(first, 0, "b")
        made.release(first.id, 0, failed=True)
        assert not stays(made, later)

    def test_what_the_cache_must_have_evicted_is_forgotten(self, first, later):
        serve(made := selector(accuracy="at_least", cache_tokens=10_000), first, 0, "b")
        for name in "abc":
            serve(made, Request("other", 10_001), 1, name)
        assert made.select(later, 60).guessed_tokens == 0

    def test_the_memory_is_bounded(self, first, later):
        serve(made := selector(accuracy="at_least", remembered_prefixes=5), first, 0, "b")
        for number in range(5):
            serve(made, Request("other", 1, session=number + 1), 1, "a")
        assert not stays(made, later)

    @pytest.mark.parametrize("cached", [0, 900])
    def test_a_reported_miss_shows_that_older_conversations_are_gone(self, first, later, cached):
        serve(made := selector(accuracy="at_least"), first, 0, "b")
        serve(made, Request("r", 1000, turns=[b"newer"]), 1, "b")
        assert made.reserve(Request("r", 1000, turns=[b"newer"]), 2).worker == "b"
        made.report_hit("r", 1000, cached)
        made.release("r", 2)
        assert stays(made, later) == bool(cached)


def test_an_exact_index_is_believed_over_the_memory():
    first, later = LATER_TURNS["hashes"]
    serve(made := selector(), first, 0, "b")
    assert made.select(later, 60).guessed_tokens == 0


@pytest.mark.parametrize("kind", ["hashes", "turns"])
def test_an_aside_in_a_session_spoils_nothing_that_is_remembered(kind):
    first, later = (replace(request, session="s") for request in LATER_TURNS[kind])
    serve(made := selector(accuracy="at_least"), first, 0, "b")
    assert made.reserve(Request("title", 500, turns=[b"title"], session="s"), 10).worker == "b"
    made.report_hit("title", 500, 0)
    made.release("title", 10)
    assert made.select(later, 60).guessed_tokens > 2900


@pytest.mark.parametrize("accuracy", ["exact", "at_least"])
def test_another_router_follows_a_conversation_only_if_the_index_may_not_show_it(accuracy):
    one, other = selector(accuracy=accuracy), selector(accuracy=accuracy)
    first, later = LATER_TURNS["hashes"]
    serve(one, first, 0, "b")
    ((worker, load),) = one.changed_loads(0).items()
    other.report_bookings(worker, "one", load, 0)
    assert stays(other, later) == (accuracy == "at_least")


def test_turns_that_the_index_sees_are_only_remembered_for_a_later_turn_that_it_does_not():
    first, later = LATER_TURNS["turns"]
    serve(made := selector(), replace(first, is_seen_by_index=True), 0, "b")
    assert made.select(replace(later, is_seen_by_index=True), 60).guessed_tokens == 0
    assert stays(made, later)


def test_a_session_that_conversations_share_does_not_take_one_from_its_cache():
    serve(made := selector(), Request("r", 9000, session="s"), 0, "b")
    assert made.select(Request("r", 4000, matches={"a": 3000}, session="s"), 60).worker == "a"


def test_unrelated_requests_that_overlap_in_one_session_are_spread():
    made = selector()
    chosen = [made.reserve(Request(f"r{number}", 4000, session="my-app"), 0).worker for number in range(6)]
    assert sorted(chosen) == list("aabbcc")
