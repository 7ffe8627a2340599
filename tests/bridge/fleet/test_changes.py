"""A fleet that changes while the bridge runs."""

import kvbus
from harness.ports import free_ports
from harness.processes import toml
from harness.waiting import caught_up, until
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, batch, stored, worker


def test_editing_the_config_adds_and_removes_workers_and_leaves_the_others_alone(processes, bus, index):
    with ZmqEngine() as a, ZmqEngine() as b:
        bridge = processes.bridge(bus, worker(a, "a"))

        def edit(*workers):
            bridge.config.write_text(toml({"bus": bus, "heartbeat": 0.002}, workers))

        a.wait_for_subscriber()
        a.publish(batch(stored([1], A)))
        edit(worker(a, "a"), worker(b, "b"))
        b.wait_for_subscriber()
        b.publish(batch(stored([1], A)))
        until(lambda: index.match(A + END, model=MODEL) == {"a": 16, "b": 16})

        edit(worker(a, "a", modle="m"))
        bridge.wait_for_log("unknown key `modle`; did you mean `model`?")
        assert index.match(A + END, model=MODEL) == {"a": 16, "b": 16}

        edit(worker(a, "a"))
        until(lambda: b.publish(batch(stored([1], A))) or "b" not in index.workers())  # events still come
        a.publish(batch())
        assert caught_up(index, "a", 2).accuracy == "exact"
        assert index.match(A + END, model=MODEL) == {"a": 16}


def test_an_engine_that_is_loading_is_waited_for_and_a_broken_one_spoils_no_other(processes, bus, engine):
    port = free_ports()

    def routes(**source):
        return {"/v1/models": {"data": [{"id": MODEL}]}, "/kv_event_sources": {"0": source}}

    with CannedServer(routes(endpoint="tcp://*:1", replay_endpoint="5558")) as broken:
        bridge = processes.start(
            "bridge", f"vllm=http://127.0.0.1:{port}", f"vllm={broken.url}", "--bus", bus
        )
        bridge.wait_for_log("cannot reach")
        bridge.wait_for_log("endpoints that cannot be used")
        with (
            CannedServer(routes(endpoint=engine.events.replace("127.0.0.1", "*")), port),
            kvbus.connect(bus) as index,
        ):
            caught_up(index, f"127.0.0.1:{port}", 0)
