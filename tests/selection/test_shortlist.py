"""In a large fleet a policy may see only a shortlist. The truth is the same policy shown every worker."""

import random
from collections import Counter

import pytest

import kvbus
from kvbus import TierMatch
from kvbus.base.terms import EngineLoad
from kvbus.selection import Load, Policy, Request, Selector, Settings, Worker, make_policy
from kvbus.selection.policy import BUILT_IN

NAMES = [f"w{number}" for number in range(150)]


def selector(policy, workers=None, **settings):
    made = Selector(policy, Settings(**settings), seed=1)
    made.set_workers(workers or map(Worker, NAMES))
    return made


def seeing_every_worker(name):
    """A subclass is a plugin's policy."""
    return type("Plugin", (BUILT_IN[name],), {})()


def prompt(name, tokens, **fields):
    return Request(str(name), len(tokens), hashes=kvbus.block_hashes(tokens, 64, "m"), **fields)


def conversations(chance, role):
    """Requests under three system prompts. Each is sent the worker that it was given, which then has it cached."""
    systems = [[number] * 1024 for number in range(3)]
    holders = [set() for _ in systems]
    earlier = []
    for number in range(10**9):
        system = chance.randrange(len(systems))
        tokens, last = systems[system], None
        if earlier and chance.random() < 0.6:
            system, tokens, last = earlier.pop(chance.randrange(len(earlier)))
        matches = dict.fromkeys(holders[system], 1024)
        if last and chance.random() < 0.8:  # or else its events have not come yet
            whole = len(tokens) // 64 * 64
            matches[last] = TierMatch(chance.choice([1024, whole]), whole, whole, whole)
        tokens = tokens + [number + 10] * chance.randrange(50, 2000)
        worker = yield prompt(number, tokens, matches=matches, role=role)
        holders[system].add(worker)
        earlier.append((system, tokens, worker))


@pytest.mark.parametrize(
    ("name", "role"),
    [("kv", "aggregated"), ("kv", "prefill"), ("kv", "decode"), ("least_loaded", "aggregated")],
)
def test_the_choice_costs_what_the_best_of_all_workers_would(name, role):
    chance = random.Random(name + role)
    accuracies = ["exact"] * 9 + ["at_most"]
    workers = [Worker(each, role=role, accuracy=chance.choice(accuracies)) for each in NAMES]
    quick, thorough = selector(make_policy(name), workers), selector(seeing_every_worker(name), workers)
    requests = conversations(chance, role)
    request, running, costs = next(requests), [], []
    for step in range(400):
        now = step / 50
        reporter, load = chance.choice(NAMES), chance.randrange(4)
        ended = running.pop(chance.randrange(len(running))) if len(running) > 200 else ""
        answering = chance.choice(running) if running else ""
        for each in (quick, thorough):
            each.report(
                reporter, now, EngineLoad(load, 0, load / 20, 20_000 * (1 + len(reporter))), 100 * step
            )
            each.prefill_complete(answering, now)
            each.release(ended, now)
        best = thorough.select(request, now)
        choice = quick.reserve(request, now)
        thorough.reserve(request, now, choice.worker)
        costs.append((choice.cost, best.cost))
        running.append(request.id)
        request = requests.send(choice.worker)
    assert sum(cost == pytest.approx(best) for cost, best in costs) >= 0.9 * len(costs)
    assert sum(cost for cost, _ in costs) <= 1.01 * sum(best for _, best in costs)


@pytest.mark.parametrize("name", BUILT_IN)
def test_equal_workers_take_turns(name):
    made = selector(make_policy(name))
    request = Request("r", 100, dict.fromkeys(NAMES, 64))
    assert Counter(made.select(request, 0).worker for _ in NAMES * 2) == Counter(NAMES * 2)


def test_a_plugins_policy_is_shown_every_worker():
    class Busiest(Policy):
        def costs(self, candidates):
            assert len(candidates) == len(NAMES)
            return [-each.requests for each in candidates]

    made = selector(Busiest())
    assert len({made.reserve(Request(str(number), 10), 0).worker for number in range(5)}) == 1


def test_only_allowed_workers_are_chosen_as_workers_come_and_go():
    made, allowed = selector(None), frozenset(NAMES[:100])
    request = Request("r", 1000, {"w120": 960, "w3": 900, "w4": 800, "gone": 999}, allowed=allowed)
    assert made.select(request, 0).worker == "w3"
    made.drain("w3")
    assert made.select(request, 0).worker == "w4"
    made.reserve(prompt("running", [1] * 640), 0, "w4")
    made.set_workers(Worker(name) for name in NAMES if name != "w4")
    made.release("running", 0)
    assert made.select(prompt("r", [1] * 640, allowed=allowed), 0).worker in allowed - {"w3", "w4"}


def test_a_worker_is_chosen_again_once_another_routers_load_on_it_has_lapsed():
    made = selector(make_policy("least_loaded"))
    for name in NAMES[1:]:
        made.reserve(Request(name, 10), 0, name)
    made.report_bookings("w0", "other", Load(50, 0, 5000, False), 0)
    assert [made.select(Request("r", 10), now).worker == "w0" for now in (1, 5)] == [False, True]


def test_a_request_waits_for_any_of_the_many_workers_that_have_its_prompt():
    made, holders = selector(None, queue="first_come", busy_requests=1), NAMES[:100]
    for name in NAMES:
        made.reserve(Request(name, 10), 0, name)
    for name in ("w0", "w57", "w99"):
        assert made.submit(Request(f"for {name}", 1000, dict.fromkeys(holders, 960)), 0) is None
        made.release(name, 0)
        assert [choice.worker for choice in made.admit(0)] == [name]


def test_engines_that_pick_their_own_ranks_are_compared_by_all_their_ranks():
    ranks = [Worker(f"e{e}/{rank}", f"e{e}", addressable=False) for e in range(10) for rank in range(4)]
    matches = {f"e{e}/0": 4032 for e in range(10)} | {f"e5/{rank}": 3968 for rank in range(4)}
    made = selector(None, ranks)
    assert {made.select(Request("r", 4096, matches), 0).worker[:2] for _ in range(20)} == {"e5"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_decode_worker_that_has_the_prompt_is_found_beside_a_busy_one_that_has_more(name):
    made = selector(make_policy(name), [Worker(each, role="decode") for each in NAMES])
    for number, worker in enumerate(["w3"] * 20 + ["w40"]):
        made.reserve(Request(str(number), 500, role="decode"), 0, worker)
    assert made.decode_holder(Request("r", 4000, {"w3": 3968, "w40": 3904}), 0) == "w40"
