"""What the router's queue does for a simulated fleet that has more than it can take."""

from itertools import count
from random import Random
from statistics import median

import pytest

# An engine that prefills a thousand tokens a second, with room for about four of the agents below.
SLOW = {
    "timing": {"prefill_token_ms": 1, "prefill_square_ms": 0, "decode_context_ms": 0},
    "engine__blocks": 250,
}


def agents(number, pause_ms=1000):
    """Each sends a turn after each pause, or when it has the last answer if that is later."""
    random, ids, requests = Random(1), count(), []
    for _ in range(number):
        start, history = random.uniform(0, 20_000), [next(ids) for _ in range(40)]
        for turn in range(12):
            history = [*history, next(ids), next(ids)]
            requests.append((start + pause_ms * turn, history, 5))
    return requests


@pytest.mark.parametrize(
    "fleet",
    [
        {"workers": 2},
        {"workers": 2, "routers__count": 3},
        {"prefill_workers": 2, "decode_workers": 2, "selection__decode_tail_tokens": 0},
    ],
)
def test_agents_that_overflow_the_caches_keep_their_prompts_and_finish_sooner(play, fleet):
    settings = SLOW | fleet | {"traffic__wait_for_answers": True}
    held, free = (play(agents(20), selection__queue=queue, **settings) for queue in ("auto", "none"))
    assert held.summary["completed"] == held.summary["requests"]
    assert held.summary["reuse"] > free.summary["reuse"] + 0.2
    assert held.summary["e2e_mean_ms"] < 0.7 * free.summary["e2e_mean_ms"]
    assert held.report.queue.reasons["cache_space"] > 0
    assert held.report.queue.longest_seconds <= 121


def test_nothing_is_held_while_the_caches_cope(play):
    result = play(agents(5), workers=2, traffic__wait_for_answers=True, **SLOW)
    assert result.report.queue.requests == 0


def test_workers_with_time_to_spare_compute_prompts_again_rather_than_hold_them(play):
    settings = SLOW | {"workers": 2, "traffic__wait_for_answers": True}
    held, free = (
        play(agents(20, pause_ms=18_000), selection__queue=queue, **settings) for queue in ("auto", "none")
    )
    assert free.summary["reuse"] < 0.5
    assert held.summary["e2e_mean_ms"] < 1.1 * free.summary["e2e_mean_ms"]


def test_nothing_waits_for_cache_space_if_nobody_comes_back(play):
    requests = [(300 * number, list(range(50 * number, 50 * number + 50)), 5) for number in range(200)]
    assert "cache_space" not in play(requests, workers=2, **SLOW).report.queue.reasons


@pytest.mark.parametrize("marks", [({"tenant": "flood"}, {"tenant": "other"}), ({}, {"priority": 1})])
def test_a_flood_does_not_hold_up_another_tenant_or_a_higher_priority(play, marks):
    flood = [(40 * number, [number] * 10, 5, marks[0]) for number in range(500)]
    others = [(12_000 + 2000 * number, [-1 - number] * 11, 5, marks[1]) for number in range(4)]

    def run(queue):
        result = play(flood + others, workers=2, engine__max_sequences=4, selection__queue=queue, **SLOW)
        own = median(each["ttft_ms"] for each in result.records if each["prompt_tokens"] == 11 * 16)
        return own, result.summary["output_tokens_per_s"]

    (wait, throughput), (unfair_wait, best_throughput) = run("auto"), run("none")
    assert wait < unfair_wait / 5
    assert throughput > 0.95 * best_throughput


def test_a_burst_of_groups_is_not_spread_but_one_hot_prompt_is(play):
    def burst(groups, samples):
        prompts = [list(range(1000 * group, 1000 * group + 128)) for group in range(groups)]
        return play([(0, prompt, 20) for prompt in prompts for _ in range(samples)], workers=4)

    groups = burst(12, 16).summary
    assert groups["reuse"] > groups["pooled_reuse"] - 0.05
    assert len({record["worker"] for record in burst(1, 64).records}) == 4


def test_four_routers_are_about_as_quick_as_one_when_long_prompts_arrive_together(play):
    requests = [(1000 * (n // 4), list(range(1000 * n, 1000 * n + 400)), 2) for n in range(60)]
    one, four = (play(requests, workers=4, routers__count=count) for count in (1, 4))
    assert four.summary["ttft_mean_ms"] < 1.1 * one.summary["ttft_mean_ms"]
