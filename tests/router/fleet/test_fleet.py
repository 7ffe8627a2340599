from collections import deque
from types import SimpleNamespace

import pytest

from kvbus.consumer.follower import KnownWorker
from kvbus.consumer.pools import HeardPools
from kvbus.http.errors import NotFound
from kvbus.router.aliases import Aliases
from kvbus.router.fleet.engines import FleetEngines
from kvbus.router.fleet.fleet import Fleet, ScaledToZero
from kvbus.router.fleet.tracking import FleetTracker
from kvbus.router.observers.health import WorkerHealth
from kvbus.router.record import Failure, LegRecord
from kvbus.selection import Selector
from kvbus.selection.dispatcher import Dispatcher
from kvbus.stream.messages import Description, Pool
from kvbus.upstream.worker import split_model_name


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


def test_a_model_that_has_lost_its_workers_is_unavailable_and_only_a_strange_one_is_not_found():
    fleet, other = Fleet(), heard("b", model="other")
    fleet.sync(heard("a", aliases=("short",), adapters=("sql",)) | other, 0)
    assert fleet.sync(other, 1, gone={"a"}) == ["a"]
    for name in ("m", "short", "sql", "m:sql"):
        with pytest.raises(ScaledToZero) as refusal:
            fleet.serving(Aliases(["*=other"]).meaning(name, fleet))
        assert refusal.value.model == "m"
    with pytest.raises(NotFound):
        fleet.serving("strange")


def test_a_bridge_that_restarts_under_a_new_name_speaks_for_its_earlier_workers():
    fleet, pools = Fleet(), HeardPools()
    fleet.sync(heard("a", bridge="old"), 0)
    pools.take("old", [Pool("llm")], 0)
    assert [fleet.sync({}, now, pools.running_bridges(now)) for now in (10, 20)] == [[], []]
    for now in (21, 27):
        pools.take("new", [Pool("llm")], now)
        forgotten = fleet.sync({}, now, pools.running_bridges(now))
    assert forgotten == ["a"]


def test_a_failing_worker_rests_until_a_probe_succeeds_whatever_its_health_check_says():
    fleet = Fleet()
    fleet.sync(heard("a"), 0)
    worker = fleet.workers["a"]
    for _ in range(3):
        assert not fleet.workers_to_probe(0)
        worker.health.record_failure("error", 0, [], had_output=False)
    assert (worker.healthy, fleet.workers_to_probe(0)) == (True, [worker])
    worker.health.record_probe(0, passed=False)
    fleet.set_reachable("a", True, 9)
    assert (worker.healthy, fleet.workers_to_probe(1), fleet.workers_to_probe(5)) == (False, [], [worker])
    worker.health.record_probe(5, passed=True)
    assert (worker.healthy, fleet.workers_to_probe(9)) == (True, [])


def test_a_sleeping_engine_is_not_probed_until_it_wakes():
    fleet = Fleet()
    fleet.sync(heard("a"), 0)
    fleet.workers["a"].health.record_probe(0, passed=False)
    fleet.sync(heard("a", asleep=True), 1)
    assert not fleet.workers_to_probe(9)
    fleet.sync(heard("a"), 9)
    assert fleet.workers_to_probe(9) == [fleet.workers["a"]]


@pytest.mark.parametrize(
    ("outcome", "release", "rests"),
    [("not_found", "1.0", False), ("not_found", "2.0", True), ("unauthorized", "1.0", True)],
)
def test_an_older_release_does_not_rest_for_lacking_a_route(outcome, release, rests):
    fleet = Fleet()
    fleet.sync(heard("a", release=release) | heard("b", release="2.0"), 0)
    refusing, answering = fleet.workers.values()
    observe = WorkerHealth(fleet, lambda: 0).observe
    blank = dict.fromkeys(LegRecord.__annotations__) | {"runs_model": True, "is_comparable": True}
    for _ in range(3):
        observe(LegRecord(**blank | {"worker": refusing, "outcome": outcome}))
        retried = {"worker": answering, "outcome": "answered", "failed_before": (Failure(refusing, 0),)}
        observe(LegRecord(**blank | retried))
    assert refusing.health.is_resting == rests


def test_a_model_may_have_colons_of_its_own():
    fleet = Fleet()
    fleet.sync(heard("a", model="s3://m", aliases=("s3://m:8b",), adapters=("sql",)), 0)
    names = ("s3://m:8b", "s3://m:8b:sql", "sql", "other:sql")
    expected = [("s3://m:8b", None), ("s3://m:8b", "sql"), ("s3://m", "sql"), ("other:sql", None)]
    assert [split_model_name(name, fleet.models, fleet.adapters) for name in names] == expected


def test_a_router_announces_itself_through_a_bridge_that_runs():
    known, sent = heard("a") | heard("b", bridge="two"), []
    follower = SimpleNamespace(
        known_workers=lambda: dict(known),
        emptied_bridges=(),
        gone_workers=deque(),
        pools=HeardPools(),
        heard_bookings=deque(),
        send_bookings=lambda _, loads: sent.append(loads),
    )
    fleet = Fleet()
    fleet.sync(known, 0)
    del known["a"]
    engines = FleetEngines(None, fleet, None, read_key=str, replaces_keys=False, clock=float)
    dispatcher = Dispatcher(Selector(), float, follower)
    index = SimpleNamespace(ready=True)
    FleetTracker(
        index=index,
        follower=follower,
        fleet=fleet,
        dispatcher=dispatcher,
        bridge=None,
        engines=engines,
        clock=float,
    ).sync()
    assert sent == [{"b": (0, 0, 0, (), ())}]
