"""A real bridge process between real sockets."""

import signal

import pytest
import zmq

import kvbus
from harness.ports import free_ports
from harness.processes import kvbus as run_kvbus
from harness.waiting import caught_up, listening, until, while_live
from kvbus.tools.recordings.format import Probe, Recording
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL
from support.vllm import END, RECORDINGS, A, B, C, batch, removed, stored, worker


def ask(index, probe):
    scope = {"model": MODEL, "adapter": probe.adapter, "salt": probe.salt, "media": probe.media}
    return while_live(index, "w", lambda: index.match(probe.tokens, **scope))


@pytest.mark.parametrize("name", ["vllm-live", "vllm-media", "vllm-swa"])
def test_an_early_and_a_late_consumer_give_the_engines_answers(name, bus_address, processes, engine):
    with kvbus.connect(bus_address) as early:
        processes.bridge(bus_address, worker(engine, options={"drafter_window": False}))
        engine.wait_for_subscriber()
        records = list(Recording.open(RECORDINGS[name]))
        while not (isinstance(records[-1], Probe) and records[-1].cached_tokens):
            records.pop()
        probes, since_last_event = [record for record in records if isinstance(record, Probe)], []
        for record in records:
            if isinstance(record, Probe):
                caught_up(early, "w", engine.sequence)
                assert ask(early, record).get("w", 0) == record.cached_tokens
                since_last_event.append(record)
            else:
                engine.publish(record.frames[2])
                since_last_event = []

        with kvbus.connect(bus_address) as late:
            late.wait_ready(timeout=30)
            assert [ask(late, p).get("w", 0) for p in since_last_event] == [
                p.cached_tokens for p in since_last_event
            ]
            assert [ask(late, probe) for probe in probes] == [ask(early, probe) for probe in probes]
            assert caught_up(late, "w", engine.sequence).accuracy == "exact"


def test_a_late_joiner_gets_what_left_the_replay_window_long_ago(bus_address, processes):
    with ZmqEngine(keep=1) as engine, kvbus.connect(bus_address) as old:
        processes.bridge(bus_address, worker(engine, replay=True))
        engine.wait_for_subscriber()
        caught_up(old, "w", 0)
        for payload in (batch(stored([1, 2], A + B)), batch(), batch()):
            engine.publish(payload)
        caught_up(old, "w", 3)
        with kvbus.connect(bus_address) as new:
            new.wait_ready(timeout=30)
            assert new.match(A + B + C + END, model=MODEL) == {"w": 32}
            engine.publish(batch(stored([3], C, parent=2)))
            for index in (old, new):
                caught_up(index, "w", 4)
                assert index.match(A + B + C + END, model=MODEL) == {"w": 48}


@pytest.mark.parametrize("replay_topic", [True, False])
def test_replay_of_either_format_fills_a_late_start_and_a_gap(processes, replay_topic, bus, index):
    with ZmqEngine(replay_topic=replay_topic) as engine:
        engine.publish(batch(stored([1, 2], A + B)))
        processes.bridge(bus, worker(engine, replay=True))
        engine.wait_for_subscriber()
        caught_up(index, "w", 1)
        assert index.match(A + B + END, model=MODEL) == {"w": 32}
        engine.publish(batch(removed(2)), lose=True)
        engine.publish(batch())
        assert caught_up(index, "w", 3).accuracy == "exact"
        assert index.match(A + B + END, model=MODEL) == {"w": 16}


def test_the_bridge_binds_for_an_engine_that_connects_and_keeps_to_its_topic(processes, bus, index):
    with ZmqEngine(connect=True, topic=b"w1") as engine:
        processes.bridge(bus, worker(engine, bind=True, topic="w1"))
        engine.wait_for_subscriber()
        engine.send([b"w10", bytes(8), batch(stored([2], B))])
        engine.publish(batch(stored([1], A)))
        caught_up(index, "w", 1)
        assert (index.match(A + END, model=MODEL), index.match(B + END, model=MODEL)) == ({"w": 16}, {})


def test_a_url_is_enough_and_each_rank_is_a_worker(processes, bus, index):
    port = free_ports()
    routes = {
        "/v1/models": {"data": [{"id": MODEL}, {"id": "alias"}, {"id": "sql", "parent": MODEL}]},
        "/version": {"version": "0.35.0"},
        "/kv_event_sources": {str(rank): {"endpoint": f"tcp://*:{port + rank}"} for rank in (0, 1)},
    }
    with (
        CannedServer(routes) as server,
        ZmqEngine(f"tcp://127.0.0.1:{port}") as zero,
        ZmqEngine(f"tcp://127.0.0.1:{port + 1}") as one,
    ):
        processes.start("bridge", f"vLLM={server.url}", "--bus", bus)
        for rank, engine in enumerate((zero, one)):
            engine.wait_for_subscriber()
            engine.publish(batch(stored([1, 2][: rank + 1], (A + B)[: 16 * rank + 16]), rank=rank))
        status = [caught_up(index, f"{server.name}/{rank}", 1) for rank in (0, 1)][1]
        assert index.match(A + B + END, model="alias") == {f"{server.name}/0": 16, f"{server.name}/1": 32}
        assert (status.instance, status.rank, status.url, status.model) == (server.name, 1, server.url, MODEL)
        assert (status.accuracy, status.adapters) == ("exact", ("sql",))
        assert status.headers == {"X-data-parallel-rank": "1"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly_and_its_workers_go(bus_address, processes, number, engine):
    with kvbus.connect(bus_address) as index:
        bridge = processes.bridge(bus_address, worker(engine), heartbeat=60)
        engine.wait_for_subscriber()
        until(lambda: engine.publish(batch(stored([1], A))) or index.match(A + END, model=MODEL))
        bridge.send_signal(number)
        assert bridge.wait(30) == 0
        until(lambda: not index.workers())
        assert bridge.log.count("w: live, exact") == 1


def test_no_token_or_salt_reaches_the_bus_or_the_log(processes, bus, engine, index):
    tokens = [0x7ABCDE01] * 16
    with zmq.Context() as context:
        listener = context.socket(zmq.SUB)
        listener.subscribe(b"")
        listener.connect(bus)
        bridge = processes.bridge(bus, worker(engine))
        engine.wait_for_subscriber()
        heard = listener.recv_multipart()[1]
        engine.publish(batch(stored([1], tokens, extra_keys=[["tenant-a"]])))
        engine.publish(batch(stored([2], [*tokens, "tenant-a"]), {"type": "tenant-a"}))
        caught_up(index, "w", 2)
        while b"batches\x02" not in heard:
            heard += listener.recv_multipart()[1]
        listener.close()
        assert index.match(tokens + END, model=MODEL, salt="tenant-a") == {"w": 16}
        for secret in (b"tenant-a", b"\x7a\xbc\xde\x01", b"\x01\xde\xbc\x7a", b"%d" % tokens[0]):
            assert secret not in heard + bridge.log.encode()


def test_a_bus_port_in_use_is_a_plain_error(engine):
    done = run_kvbus("bridge", "vllm=http://127.0.0.1:1", "--bus", engine.events)
    assert done.returncode == 2
    assert f"cannot listen on {engine.events}" in done.stderr


def test_a_health_probe_of_a_bound_port_is_no_break(processes, bus, index):
    with ZmqEngine(connect=True) as engine:
        processes.bridge(bus, worker(engine, bind=True))
        engine.wait_for_subscriber()
        engine.publish(batch(stored([1], A)))
        for sent in range(1, 20):
            assert caught_up(index, "w", sent).accuracy == "exact"
            assert listening(int(engine.events.rpartition(":")[2]))
            engine.publish(batch())
