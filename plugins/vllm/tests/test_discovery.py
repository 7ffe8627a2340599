from functools import partial

import pytest

from harness.ports import free_endpoint
from kvbus.plugin import KvbusError, ZmqSource
from support.discovery import discover_from
from support.engines import CannedServer

SERVER = {"/v1/models": {"data": [{"id": "m"}]}, "/version": {"version": "0.30.0"}}
RUNNING = 'vllm:num_requests_running{engine="%d",model_name="m"} 0.0\n'
discover = partial(discover_from, "vllm")


@pytest.mark.parametrize(
    ("config", "source"),
    [
        (
            {"endpoint": "tcp://*:6000", "replay_endpoint": "tcp://0.0.0.0:6100", "topic": "kv"},
            ZmqSource("tcp://127.0.0.1:6000", "tcp://127.0.0.1:6100", topic="kv"),
        ),
        ({"endpoint": "tcp://127.0.0.1:6000"}, ZmqSource("tcp://127.0.0.1:6000", bind=True)),
        ({"endpoint": "tcp://192.0.2.7:41234"}, ZmqSource("tcp://192.0.2.7:41234")),
        ({"endpoint": "ipc:///run/kv"}, ZmqSource("ipc:///run/kv")),
    ],
)
def test_the_bridge_takes_the_other_end_of_each_endpoint(config, source):
    assert discover(SERVER | {"/kv_event_sources": {"0": config}}).sources == [source]


def test_an_older_release_is_taken_to_use_the_default_ports():
    found = discover(SERVER | {"/metrics": RUNNING % 0 + RUNNING % 1})
    assert [(s.rank, s.events) for s in found.sources] == [
        (0, "tcp://127.0.0.1:5557"),
        (1, "tcp://127.0.0.1:5558"),
    ]


@pytest.mark.parametrize(("more", "eagle"), [("", False), ("vllm:spec_decode_num_drafts_total 0\n", None)])
def test_the_metrics_show_whether_anything_drafts_tokens(more, eagle):
    assert discover(SERVER | {"/metrics": RUNNING % 0 + more}).options.eagle is eagle


def test_another_kind_of_server_is_named_as_such():
    with pytest.raises(KvbusError, match="root of a vLLM server"):
        discover({})


def test_with_events_off_the_bridge_gives_the_flag_and_waits(processes):
    with CannedServer(SERVER | {"/kv_event_sources": {}}) as server:
        bridge = processes.start("bridge", f"vllm={server.url}", "--bus", free_endpoint())
        bridge.wait_for_log("start it with --kv-events-config")
        server.routes["/kv_event_sources"] = {"0": {"endpoint": free_endpoint()}}
        bridge.wait_for_log("for the model m")
        assert bridge.log.count("--kv-events-config") == 1


def test_adapters_paths_and_drafting_are_discovered():
    cards = [{"id": "m"}, {"id": "sql", "parent": "m", "root": "/adapters/sql-2"}]
    routes = {"/v1/models": {"data": cards}, "/version": {"version": "0.34.0"}, "/kv_event_sources": {}}
    options = discover(routes | {"/metrics": "vllm:spec_decode_num_drafts_total 0\n"}).options
    assert (options.adapter_paths, options.speculative) == ({"sql": "/adapters/sql-2"}, True)
