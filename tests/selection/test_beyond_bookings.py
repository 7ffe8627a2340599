"""What the selector makes of cache space, earlier conversations, engines' reports and other routers."""

from collections import Counter

import pytest
from msgspec.structs import replace

import kvbus
from kvbus import EngineLoad
from kvbus.selection import Load, Policy, Request, Selector, Settings, Worker, make_policy

SYSTEM = list(range(8192))


class Watcher(Policy):
    name = "watcher"
    seen: list = []  # noqa: RUF012

    def costs(self, candidates):
        self.seen[:] = candidates
        return [0.0] * len(candidates)


def selector(policy=None, accuracy="exact", **settings):
    made = Selector(policy, Settings(**settings), seed=1)
    made.set_workers(Worker(name, accuracy=accuracy) for name in "abc")
    return made


def prompt(tokens, name="r", **fields):
    return Request(name, len(tokens), hashes=kvbus.block_hashes(tokens, 64, "m"), **fields)


def serve(made, request, now, worker=None):
    choice = made.reserve(request, now, worker)
    made.release(request.id, now)
    return choice


def seen_on_a(made, now):
    made.select(Request("asked", 1), now)
    return made.policy.seen[0]


def new_sessions(made, count):
    """Each starts with the system prompt, which a worker has once a session has gone there."""
    placed = Counter()
    for number in range(count):
        request = prompt(SYSTEM + [number + 10**6] * 2048, matches=dict.fromkeys(placed, len(SYSTEM)))
        placed[serve(made, request, 60.0 * number).worker] += 1
    return placed


def test_sessions_under_one_long_prompt_are_shared_out_by_the_size_of_each_cache():
    made = selector()
    for name, tokens in (("a", 100_000), ("b", 100_000), ("c", 300_000)):
        made.report(name, 0, EngineLoad(capacity_tokens=tokens))
    placed = new_sessions(made, 500)
    assert [placed[name] for name in "abc"] == pytest.approx([100, 100, 300], abs=15)


def test_a_prompt_is_not_copied_while_there_is_room_or_if_space_has_no_price():
    assert len(new_sessions(selector(cache_tokens=10**8), 200)) == 1
    assert len(new_sessions(selector(make_policy("kv", {"space_weight": 0}), cache_tokens=10**4), 200)) == 1


def test_stored_tokens_count_once_whoever_sent_them():
    made = selector(Watcher(), cache_tokens=100_000)
    for name in "abc":
        made.report(name, 0, stored_tokens=7_000_000)
    serve(made, Request("r", 20_000), 0, "a")
    made.report("a", 1, stored_tokens=7_020_000)
    made.report("b", 1, stored_tokens=7_020_000)
    seen_on_a(made, 1)
    a, b, c = (candidate.pressure for candidate in made.policy.seen)
    assert a == pytest.approx(b, rel=0.1)
    assert c < 0.7 < 1.1 < a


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
def test_another_router_is_told_where_a_conversation_went_only_if_the_index_may_not_show_it(accuracy):
    one, other = selector(accuracy=accuracy), selector(accuracy=accuracy)
    first, later = LATER_TURNS["hashes"]
    serve(one, first, 0, "b")
    ((worker, load),) = one.changed_loads(0).items()
    other.report_bookings(worker, "one", load, 0)
    assert bool(load.prefixes) == stays(other, later) == (accuracy == "at_least")
