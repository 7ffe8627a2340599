"""Engines that die, freeze and come back, before a real bridge."""

import signal
import sys
from pathlib import Path

import pytest

from harness.ports import free_endpoint
from harness.waiting import caught_up, until
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, B, C, batch, cached, removed, stored, worker


def state(index, name="w"):
    return getattr(index.workers().get(name), "state", None)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("missed", [0, 1, 3])
def test_an_engine_that_restarts_loses_its_old_blocks(processes, replay, missed, bus, index):
    """With 3 missed, the new life's first batch to arrive has the very number that was due."""
    with ZmqEngine() as old:
        processes.bridge(bus, worker(old, replay=replay))
        old.wait_for_subscriber()
        for payload in (batch(stored([1, 2], A + B)), batch(), batch()):
            old.publish(payload)
        until(lambda: cached(index, A + B) == 32)
        caught_up(index, "w", 3)
    until(lambda: state(index) == "down")
    assert cached(index, A + B) == 0

    with ZmqEngine(old.events, old.replay, history=[batch()] * missed) as new:
        new.wait_for_subscriber()
        new.publish(batch(stored([3], C)))
        until(lambda: cached(index, C) == 16)
        assert cached(index, A + B) == 0
        assert index.workers()["w"].accuracy == ("exact" if replay or not missed else "at_least")


def test_an_engine_that_comes_back_with_another_model_is_not_claimed_under_the_old(processes, bus, index):
    events = free_endpoint()
    routes = {
        "/v1/models": {"data": [{"id": MODEL}]},
        "/kv_event_sources": {"0": {"endpoint": events.replace("127.0.0.1", "*")}},
    }
    with CannedServer(routes) as server:
        with ZmqEngine(events) as old:
            processes.bridge(bus, {"name": "w", "engine": "vllm", "url": server.url})
            old.wait_for_subscriber()
            caught_up(index, "w", 0)
            del routes["/v1/models"]
        with ZmqEngine(events) as new:
            new.wait_for_subscriber()
            new.publish(batch(stored([1], A)))
            until(lambda: index.workers()["w"].counters.get("batches") == 1)
            assert (state(index), cached(index, A)) == ("syncing", 0)
            routes["/v1/models"] = {"data": [{"id": "other"}]}
            until(lambda: [status.model for status in index.workers().values()] == ["other"])


ENGINE = """
import signal, sys
from support.engines import ZmqEngine
from support.vllm import A, batch, stored
engine = ZmqEngine(sys.argv[1], connect=sys.argv[2] == "True")
engine.wait_for_subscriber()
engine.publish(batch(stored([1], A)))
signal.pause()
"""


@pytest.mark.parametrize("bind", [False, True])
def test_a_frozen_or_dead_engine_scores_0_and_an_idle_one_keeps_its_blocks(processes, bind, bus, index):
    events = free_endpoint()
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    engine = processes.launch("engine", sys.executable, "-c", ENGINE, events, bind, env=env, own_group=False)
    with ZmqEngine() as idle:
        processes.bridge(bus, worker(idle, events=events, bind=bind), worker(idle, "idle", replay=True))
        idle.publish(batch(stored([1], A)))
        until(lambda: index.match(A + END, model=MODEL) == {"w": 16, "idle": 16})
        engine.send_signal(signal.SIGSTOP)
        until(lambda: state(index) == "down")
        assert index.match(A + END, model=MODEL) == {"idle": 16}
        engine.send_signal(signal.SIGCONT)
        until(lambda: state(index) == "live")
        assert cached(index, A) == (0 if bind else 16)  # when bound, the connection was cut
        engine.kill()
        until(lambda: state(index) == "down")


def test_replay_repairs_a_gap_once_and_a_lost_last_batch(processes, bus, engine, index):
    processes.bridge(bus, worker(engine, replay=True))
    engine.wait_for_subscriber()
    caught_up(index, "w", 0)
    engine.publish(batch(stored([1, 2, 3], A + B + C)))
    engine.publish(batch(removed(3)), lose=True)
    engine.publish(batch())
    caught_up(index, "w", 3)
    assert (cached(index, A + B + C), engine.requests.count(1)) == (32, 1)
    engine.publish(batch(removed(2)), lose=True)
    assert caught_up(index, "w", 4).accuracy == "exact"
    assert cached(index, A + B + C) == 16


def test_a_silent_replay_socket_holds_up_no_other_worker_and_not_for_long(processes, bus, index):
    with ZmqEngine() as mute, ZmqEngine() as other:
        processes.bridge(bus, worker(mute) | {"replay": free_endpoint()}, worker(other, "other"))
        for engine in (mute, other):
            engine.wait_for_subscriber()
        mute.publish(batch(stored([1, 2], A + B)))
        caught_up(index, "w", 1)
        mute.publish(batch(removed(2)), lose=True)
        mute.publish(batch(stored([3], C, parent=1)))
        until(lambda: state(index) == "syncing")
        other.publish(batch(stored([1], A)))
        caught_up(index, "other", 1)
        assert caught_up(index, "w", 2).accuracy == "at_least"
        assert (cached(index, A + B), cached(index, A + C)) == (16, 32)
