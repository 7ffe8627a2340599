"""What the selector makes of each worker's cache space."""

from collections import Counter

import pytest

from kvbus import EngineLoad
from kvbus.selection import Request, make_policy
from support.selecting import SYSTEM, Watcher, prompt, seen_on_a, selector, serve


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
