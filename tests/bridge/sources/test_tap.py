"""A real bridge, `doctor` and `record` before real taps, which are on stand-in schedulers."""

import json
import os
from dataclasses import replace

import pytest
import zmq

import kvbus
from harness.processes import kvbus as run_kvbus
from harness.waiting import until
from kvbus.bridge.config import instance_config
from kvbus.bridge.engines import discovery
from kvbus.plugin import TapSource, Tier, ZmqSource
from kvbus.plugin.taps import taps_in
from kvbus.stream.messages import Verdict, Verdicts
from kvbus.tap.keys import keys_of
from kvbus.tap.server import listing
from kvbus.upstream.engine_http import open_http_client
from support.doctoring import doctor
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, batch, stored
from support.vllm_scheduler import Scheduler, pretend_vllm_is_installed, request, server_of

FIRST, SECOND = (list(range(start, start + 13)) for start in (100, 200))
SECRET = {"KVBUS_SECRET": "the fleet's secret"}


@pytest.fixture(autouse=True)
def vllm(monkeypatch):
    pretend_vllm_is_installed(monkeypatch)


@pytest.fixture
def guarded(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("KVBUS_SECRET", SECRET["KVBUS_SECRET"])
        scheduler = Scheduler()
    with scheduler:
        yield scheduler


def wait_for(index, prompt, expected):
    def is_so():
        exact = all((each.state, each.accuracy) == ("live", "exact") for each in index.workers().values())
        return exact and index.match(prompt, model=MODEL) == expected

    until(is_so, lambda: f"{expected} from {index.workers()}")


def test_a_late_bridge_is_exact_on_each_rank_and_again_after_whatever_goes_wrong(processes, bus, index):
    with Scheduler() as zero, Scheduler(rank=1) as one, server_of(zero, one) as server:
        zero.schedule(request(FIRST))
        one.schedule(request(FIRST[:9]))
        processes.bridge(bus, {"name": "w", "engine": "vllm", "url": server.url})
        wait_for(index, FIRST, {"w/0": 12, "w/1": 8})
        assert index.workers()["w/1"].headers == {"X-data-parallel-rank": "1"}

        one.tap._server.drop_readers()
        one.schedule(request(SECOND), evict=list(one.pool.copies))
        wait_for(index, SECOND, {"w/1": 12})
        wait_for(index, FIRST, {"w/0": 12})

        zero.tap._server.publish(b"\x81damaged")
        zero.schedule(request(SECOND))
        wait_for(index, SECOND, {"w/0": 12, "w/1": 12})

        # The engine's cache has not been emptied, whatever the operator believes.
        losses = index.workers()["w/0"].counters["losses"]
        assert not run_kvbus("reset", "w/0", "--bus", bus).returncode
        until(lambda: index.workers()["w/0"].counters["losses"] > losses)
        wait_for(index, FIRST, {"w/0": 12})
        assert not index.workers()["w/1"].counters["clears"]


def test_when_the_tap_stops_the_bridge_reads_the_engines_own_events(processes, bus, guarded):
    own = ZmqEngine(history=[batch(stored([1], A))])
    with (
        own,
        server_of(guarded, events=own) as server,
        kvbus.connect(bus, secret=SECRET["KVBUS_SECRET"]) as index,
    ):
        guarded.schedule(request(FIRST))
        bridge = processes.bridge(bus, {"name": "w", "engine": "vllm", "url": server.url}, env=SECRET)
        wait_for(index, FIRST, {"w": 12})
        guarded.pool.copies.popitem()
        guarded.schedule()
        until(lambda: index.match(A + END, model=MODEL) == {"w": 16})
        assert not index.match(FIRST, model=MODEL)
        bridge.wait_for_log("its kvbus tap is off, as the cache has changed")


def test_a_tap_with_the_secret_admits_only_its_holders(guarded):
    guarded.schedule(request(FIRST))
    with server_of(guarded) as server:
        argument = f"vllm={server.url}"
        assert "there is none here" in doctor(argument)["events_off"]["text"]
        assert "refuses this secret" in doctor(argument, env={"KVBUS_SECRET": "other"})["events_off"]["text"]
        assert not doctor(argument, env=SECRET).faults

    # Neither a plain connection nor one that knows only the tap's public key gets through the handshake.
    public, secret = zmq.curve_keypair()
    tap_key = keys_of(SECRET["KVBUS_SECRET"].encode()).tap.public
    for keys in ({}, {"curve_serverkey": tap_key, "curve_publickey": public, "curve_secretkey": secret}):
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            for name, value in keys.items():
                setattr(socket, name, value)
            with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
                socket.connect(f"tcp://127.0.0.1:{guarded.tap.describe()['port']}")
                assert zmq.utils.monitor.recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
                socket.disable_monitor()


def test_a_tap_without_the_secret_listens_on_loopback_alone():
    with Scheduler() as engine:
        assert engine.tap._server._listener.socket.last_endpoint.startswith(b"tcp://127.0.0.1:")


def test_a_recording_of_a_tap_starts_with_its_snapshot(guarded, tmp_path):
    guarded.schedule(request(FIRST))
    recording = tmp_path / "recording.jsonl"
    with server_of(guarded) as server:
        done = run_kvbus(
            "record", f"vllm={server.url}", "--output", recording, "--seconds", 0, env=os.environ | SECRET
        )
    assert not done.returncode, done.stderr
    with recording.open("a") as file:
        print(json.dumps({"type": "probe", "tokens": FIRST, "cached_tokens": 12}), file=file)
    assert "1 exact, 0 over, 0 under; accuracy exact" in run_kvbus("verify", recording).stdout


@pytest.mark.parametrize(("rank_in_pod", "kind"), [(None, ZmqSource), (0, TapSource)])
async def test_events_in_the_config_override_a_tap_unless_they_are_for_many_pods(rank_in_pod, kind):
    with Scheduler() as engine, server_of(engine) as server, open_http_client() as client:
        table = {"engine": "vllm", "url": server.url, "events": 5557}
        config = replace(instance_config(table, "the test"), rank_in_pod=rank_in_pod)
        found = await discovery.discover(config, discovery.http_of(config, client))
    assert [type(source) for source in discovery.sources_of(config, found)] == [kind]
    assert found.options.tap == (kind is TapSource)


def test_a_new_snapshot_does_not_bring_back_a_label_that_reported_hits_took_away(processes, bus, index):
    with Scheduler() as scheduler, server_of(scheduler) as server:
        scheduler.schedule(request(FIRST))
        processes.bridge(bus, {"name": "w", "engine": "vllm", "url": server.url})
        wait_for(index, FIRST, {"w": 12})

        def is_contradicted():
            index.follower.send_reports(Verdicts, {"w": ([Verdict(13, 12, 0, Tier.GPU)] * 4,)})
            return index.workers()["w"].accuracy == "at_most"

        until(is_contradicted)
        scheduler.tap._server.drop_readers()
        scheduler.schedule(request(SECOND))
        until(lambda: index.match(SECOND, model=MODEL) == {"w": 12})
        assert index.workers()["w"].accuracy == "at_most"


def test_a_later_build_than_any_checked_is_not_exact_with_the_tap_either(processes, bus, index):
    with Scheduler() as scheduler, server_of(scheduler) as server:
        scheduler.schedule(request(FIRST))
        server.routes["/version"] = {"version": "0.36.1rc1.dev412"}
        processes.bridge(bus, {"name": "w", "engine": "vllm", "url": server.url})
        until(lambda: index.match(FIRST, model=MODEL) == {"w": 12})
        assert index.workers()["w"].accuracy == "estimate"


def test_a_tap_whose_core_is_busy_is_not_taken_for_no_tap():
    with pytest.raises(kvbus.KvbusError, match="has not heard from the engine's core"):
        taps_in(listing([]), "http://gpu-1:8000")


def test_one_secret_gives_the_same_keys_from_a_file_and_from_a_variable():
    assert keys_of(b"a secret\n") == keys_of(b"a secret")
