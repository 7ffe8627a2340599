"""A real bridge before a server that keeps a poll open, as the engine's stable releases do."""

import threading

import pytest

from harness.waiting import PATIENCE, caught_up, until
from support.doctoring import doctor
from support.rig import MODEL
from support.trtllm import PROMPT, V2, TrtllmServer


def test_an_open_poll_is_never_abandoned_whether_the_engine_is_busy_or_frozen(processes, bus, index):
    polls, answer, running = [], threading.Event(), threading.Event()
    running.set()
    with TrtllmServer(V2) as server:
        server.routes["/version"] = lambda: running.wait(PATIENCE) and {"version": "1.1.0"}
        server.routes["/kv_cache_events"] = lambda: (polls.append(1), answer.wait(PATIENCE), server.drain())[
            2
        ]
        server.send(V2.created(), V2.stored(PROMPT))
        bridge = processes.bridge(bus, server.worker() | {"events": f"{server.url}/kv_cache_events"})
        status = caught_up(index, "w", 0)
        assert status.accuracy == "estimate"
        assert "a poll has been open" in status.reasons[0]

        running.clear()
        until(lambda: index.workers()["w"].state == "down")  # which takes longer than a request's time limit
        running.set()
        caught_up(index, "w", 0)
        assert len(polls) == 1

        answer.set()
        status = caught_up(index, "w", 2)
        assert (status.accuracy, status.counters["losses"]) == ("exact", 0)
        assert index.match(PROMPT, model=MODEL) == {"w": 28}
        assert bridge.log.count("upgrade to") == 1


@pytest.mark.parametrize(("version", "warns"), [("1.0.0", True), ("1.2.1", True), ("1.3.0", False)])
def test_doctor_says_what_polling_costs_without_polling(version, warns):
    with TrtllmServer() as server:
        server.routes["/version"] = {"version": version}
        report = doctor(f"trtllm={server.url}")
    assert ("slow_poll" in report.warnings) == warns
    assert not warns or "1.3" in report["slow_poll"]["fix"]


def test_doctor_does_not_call_a_waiting_engine_of_uncertain_release_unreachable():
    done = threading.Event()
    with TrtllmServer() as server:
        server.routes["/version"] = {"version": "1.3.0rc1"}
        server.routes["/kv_cache_events"] = lambda: done.wait(PATIENCE) and []
        report = doctor(f"trtllm={server.url}", "--poll", wait=3)
        done.set()
    assert not report.faults
    assert "silent" in report.warnings
