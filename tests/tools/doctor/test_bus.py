"""Each finding about a bus, from a real bridge."""

import threading

import zmq

import kvbus
from harness.ports import free_endpoint
from harness.waiting import PATIENCE, caught_up, until
from support import trtllm, vllm
from support.doctoring import StandIn, doctor
from support.engines import ZmqEngine


def test_a_probe_through_a_running_bridge(processes, bus_address):
    with StandIn() as engine, kvbus.connect(bus_address) as index:
        processes.bridge(bus_address, {"engine": "vllm", "url": engine.url}, heartbeat=0.05)
        caught_up(index, engine.name, 0)
        report = doctor("--bus", bus_address, "--probe")
    assert (report.faults, report.warnings, set(report)) == (set(), set(), {"bus", "events", "probe"})


def test_each_kind_of_silent_zero_is_told_apart(processes, bus, index):
    store = vllm.batch(vllm.stored([1], vllm.A))
    with (
        ZmqEngine() as idle,
        ZmqEngine(history=[b"\xc1"]) as garbled,
        ZmqEngine(history=[store]) as sound,
        trtllm.TrtllmServer(trtllm.V2) as polled,
    ):
        polled.send(trtllm.V2.created(), trtllm.V2.stored(trtllm.PROMPT, salt="tenant-a"))
        with ZmqEngine() as dying:
            engines = {"idle": idle, "garbled": garbled, "sound": sound, "dead": dying}
            tables = [vllm.worker(engine, name, replay=True) for name, engine in engines.items()]
            never = vllm.worker(idle, "never", events=free_endpoint())
            processes.bridge(bus, *tables, never, polled.worker("polled"), heartbeat=0.05)
            for name, batches in {"idle": 0, "garbled": 1, "sound": 1, "dead": 0, "polled": 2}.items():
                caught_up(index, name, batches)
        until(lambda: index.workers()["dead"].state == "down")
        report = doctor("--bus", bus, "--tokens", vllm.B + vllm.END)
        assert "wrong_model" in doctor("--bus", bus, "--model", "model").faults
    found = {(f["subject"], f["code"]) for f in report.all if f["level"] != "ok" and f["code"] != "inexact"}
    assert found == {
        ("never", "unreachable"),
        ("dead", "down"),
        ("idle", "silent"),
        ("garbled", "cannot_decode"),
        ("polled", "unknown_scopes"),
        ("the prompt", "nothing_matches"),
    }


def test_a_worker_that_is_still_catching_up(processes, bus, engine, index):
    replay, done = free_endpoint(), threading.Event()

    def replay_without_end():
        with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
            router.linger, router.rcvtimeo = 0, 1000 * int(PATIENCE)
            router.bind(replay)
            client, number = router.recv_multipart()[0], 0
            while not done.wait(0.05):
                router.send_multipart([client, b"", b"", number.to_bytes(8), vllm.batch()])
                number += 1

    replaying = threading.Thread(target=replay_without_end)
    replaying.start()
    try:
        processes.bridge(bus, vllm.worker(engine) | {"replay": replay}).wait_for_log("w: syncing")
        index.wait_ready(PATIENCE)
        report = doctor("--bus", bus)
    finally:
        done.set()
        replaying.join()
    assert (report.faults, report.warnings) == (set(), {"not_live"})


def test_wrong_secret(processes, bus, engine):
    bridge = processes.bridge(
        bus, vllm.worker(engine, replay=True), env={"KVBUS_SECRET": "s"}, heartbeat=0.05
    )
    bridge.wait_for_log("live")
    assert doctor("--bus", bus).faults == {"wrong_secret"}
    assert doctor("--bus", bus, env={"KVBUS_SECRET": "s"}).faults == set()


def test_no_bridge_or_no_workers(processes, bus):
    assert "start `kvbus bridge`" in doctor("--bus", bus, wait=0.3)["unreachable"]["fix"]
    with StandIn(events=False) as engine:
        processes.bridge(bus, {"engine": "vllm", "url": engine.url})
        assert doctor("--bus", bus).faults == {"no_workers"}
