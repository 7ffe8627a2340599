"""The parts with no I/O."""

import json

import pytest
from msgspec.structs import replace

from kvbus.consumer.follower import KnownWorker
from kvbus.plugin import Scope
from kvbus.router.core.apis import Completions
from kvbus.router.core.errors import NotFound, RouterError
from kvbus.router.core.fleet import Fleet
from kvbus.router.core.hit_check import Comparison, HitReports, ResponseEnds
from kvbus.router.core.plugin_guards import dialect_of
from kvbus.router.core.retries import RetryBudget
from kvbus.router.embedded_bridge import ScopeLimiter
from kvbus.router.server.refusals import status_of
from kvbus.stream.messages import Description


def heard(name, bridge="one", model="m", state="live", **fields):
    fixed = {"engine": "e", "fingerprint": "", "accuracy": "exact", "block_size": 16}
    return {
        name: KnownWorker(Description(model=model, state=state, url=name, **fixed, **fields), state, bridge)
    }


def test_a_worker_outlives_its_bridge_while_its_engine_answers():
    fleet, other = Fleet(), heard("c", bridge="two")
    fleet.sync(heard("a") | heard("b") | other, 0)
    assert (fleet.sync(other, 1), fleet.urls_to_check()) == ([], {"a", "b"})
    fleet.set_reachable("a", True, 50)
    fleet.set_reachable("b", False, 50)
    assert fleet.sync(other, 100) == ["b"]
    assert [worker.name for worker in fleet.serving("m")] == ["a", "c"]


def test_a_worker_that_its_running_bridge_leaves_out_is_forgotten():
    fleet = Fleet()
    fleet.sync(heard("a") | heard("b"), 0)
    assert [fleet.sync(heard("a"), now) for now in (1, 2, 7)] == [[], [], ["b"]]


def test_a_failing_worker_rests_until_a_probe_succeeds_whatever_its_health_check_says():
    fleet = Fleet()
    fleet.sync(heard("a"), 0)
    worker = fleet.workers["a"]
    for _ in range(3):
        assert worker.healthy
        fleet.record_failure(worker, 0)
    fleet.set_reachable("a", True, 9)
    assert (worker.healthy, fleet.workers_to_probe(1), fleet.workers_to_probe(5)) == (False, [], [worker])
    fleet.record_success(worker)
    assert (worker.healthy, fleet.workers_to_probe(9)) == (True, [])


def test_a_model_may_have_colons_of_its_own():
    fleet = Fleet()
    fleet.sync(heard("a", model="s3://m", aliases=("s3://m:8b",), adapters=("sql",)), 0)
    names = ("s3://m:8b", "s3://m:8b:sql", "sql", "other:sql")
    expected = [("s3://m:8b", None), ("s3://m:8b", "sql"), ("s3://m", "sql"), ("other:sql", None)]
    assert [fleet.split(name) for name in names] == expected


@pytest.mark.parametrize("step", [1, 7, 100_000])
def test_usage_is_found_however_the_response_is_cut(step):
    usage = {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    parts = [{"text": "x" * 20_000, "usage": None}, {"usage": usage, "text": '"usage": {"é": 1}'}]
    data, tail = (
        "".join(f"data: {json.dumps(part)}\n\n" for part in parts).encode(),
        ResponseEnds(streamed=True),
    )
    for start in range(0, len(data), step):
        tail.add(data[start : start + step])
    assert Completions().usage(b"", tail.end) == usage


def test_a_part_block_is_no_drift():
    verdicts = [Comparison(100, 32, 32, 100, cached).verdict for cached in (0, 32, 63, 64)]
    assert verdicts == ["too_high", "agrees", "agrees", "too_low"]


def test_a_drift_gives_the_workers_own_reason():
    worker = heard("a", reasons=("it joined late",))["a"].description
    low, bounded = Comparison(100, 0, 16, 100, 64), replace(worker, accuracy="at_least")
    assert low.explain("live", bounded).endswith("the worker says why: it joined late")
    assert "the index was stale" in low.explain("live", worker)


def test_a_missing_hit_is_a_drift_only_if_the_engine_still_reports_hits():
    reports, hit, missed = HitReports(), Comparison(100, 64, 16, 100, 64), Comparison(100, 64, 16, 100, 0)
    assert reports.settle(missed, reported=False) == []
    assert reports.settle(hit, reported=True) == [hit]
    assert reports.settle(missed, reported=False) == []
    assert reports.settle(hit, reported=True) == [missed, hit]
    assert not any(reports.settle(missed, reported=False) for _ in range(100))
    assert reports.settle(hit, reported=True) == [hit]


def test_retries_that_are_refused_again_stay_near_a_tenth_of_all_requests():
    budget, retries = RetryBudget(), 0
    for _ in range(1000):
        budget.note_request()
        while budget.allows(now=0):
            budget.note_wasted_retry()
            retries += 1
    assert (100 <= retries <= 110, budget.allows(now=1)) == (True, True)


def test_scopes_are_passed_on_within_a_bound_and_again_later():
    told, now = [], 0
    scopes = ScopeLimiter(lambda scope, _: told.append(scope.salt), lambda: now)
    for salt in ("x" * 2000, "0", *map(str, range(1000))):
        scopes.learn(Scope(salt=salt), None)
    now = 1
    scopes.learn(Scope(salt="0"), None)
    assert told == [*map(str, range(256)), "0"]


def test_a_new_kind_of_error_has_the_status_of_its_base_class():
    assert [status_of(type("New", (base,), {})()) for base in (NotFound, RouterError)] == [404, 500]


def test_a_dialect_is_not_asked_about_an_api_that_it_does_not_know():
    body = {"prompt": "hi"}
    assert dialect_of("vllm", "completions").call("tokenize", body) == ("/tokenize", body)
    assert dialect_of("vllm", "of a later release").call("tokenize", body) is None
