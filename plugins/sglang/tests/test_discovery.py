import json
from functools import partial

import msgspec
import pytest
from msgspec.structs import asdict

import kvbus
from harness.waiting import until
from kvbus.plugin import KvbusError, ZmqSource
from kvbus_sglang.options import Options
from support.discovery import discover_from
from support.engines import CannedServer, ZmqEngine
from support.sglang import Sglang, hashes, report, server_info, stored
from support.vllm import CLEARED, batch

discover = partial(discover_from, "sglang")


def server(config, **settings):
    events = config and json.dumps(config)
    return {"/server_info": server_info(served_model_name="m", kv_events_config=events, **settings)}


@pytest.mark.parametrize(
    ("config", "source"),
    [
        ({"replay_endpoint": "tcp://*:6100"}, ZmqSource("tcp://127.0.0.1:5557", "tcp://127.0.0.1:6100")),
        ({"endpoint": "tcp://127.0.0.1:6000"}, ZmqSource("tcp://127.0.0.1:6000", bind=True)),
        ({"endpoint": "tcp://127.0.0.1:6000", "bind": True}, ZmqSource("tcp://127.0.0.1:6000")),
        ({"endpoint": "ipc:///run/kv", "topic": "kv"}, ZmqSource("ipc:///run/kv", topic="kv")),
    ],
)
def test_the_bridge_takes_the_other_end_of_each_endpoint(config, source):
    assert discover(server({"publisher": "zmq"} | config)).sources == [source]


def test_each_rank_has_its_ports_and_its_header():
    found = discover(server({"publisher": "zmq", "replay_endpoint": "tcp://*:5657"}, dp_size=2))
    assert found.sources[1] == ZmqSource(
        "tcp://127.0.0.1:5558", "tcp://127.0.0.1:5658", rank=1, headers={"X-data-parallel-rank": "1"}
    )


@pytest.mark.parametrize(
    ("routes", "cause"),
    [
        (server(None), "--kv-events-config"),
        (server({"publisher": "zmq"}, disable_radix_cache=True), "--disable-radix-cache"),
        (server({"publisher": "zmq"}, dp_size=2, version="0.5.14"), "rank 0"),
    ],
)
def test_with_no_events_the_cause_is_given(routes, cause):
    found = discover(routes)
    assert not found.sources
    assert cause in found.no_sources


def label(routes, **options):
    """The accuracy of a worker with no tap and the options that discovery finds."""
    found = msgspec.structs.asdict(discover(routes, **options).options)
    return Sglang(CLEARED, **found).status.accuracy


@pytest.mark.parametrize(
    ("routes", "window", "state"),
    [
        (server(None), False, False),
        (server(None, pools={"token_capacity_swa": 4096}), True, False),
        (server(None, pools={"token_capacity_window": {"window_63": 4096}}), True, False),
        (server(None, scheduler={"max_mamba_cache_size": 40}), False, True),
        (server(None, enable_unified_memory=True, uses_mamba_radix_cache=True), False, True),
    ],
)
def test_the_layout_comes_from_the_schedulers_pools_whatever_the_model_is_called(routes, window, state):
    for name in ("NextYearsForCausalLM", "Qwen3NextForCausalLM", "GptOssForCausalLM"):
        options = discover(routes | {"/model_info": {"architectures": [name]}}).options
        assert (options.sliding_window, options.recurrent) == (window, state)
    assert label(routes) == ("at_most" if window or state else "exact")


@pytest.mark.parametrize(
    "routes",
    [
        server(None, internal_states=[]),
        server(None, internal_states=[{"memory_usage": {"token_capacity_swa": None}}]),
        server(None, internal_states=[{"max_mamba_cache_size": None, "memory_usage": {"token_capacity": 9}}]),
        server(None, enable_unified_memory=True),
    ],
)
def test_a_server_that_does_not_report_its_pools_is_exact_only_on_the_users_word(routes):
    assert (label(routes), label(routes, sliding_window=False, recurrent=False)) == ("at_most", "exact")


@pytest.mark.parametrize(
    ("settings", "accuracy"),
    [
        ({"hicache_storage_backend": "mooncake"}, "at_least"),
        ({"enable_lmcache": True}, "at_least"),
        ({"enable_flexkv": True}, "at_least"),
        ({"radix_cache_backend": "flexkv"}, "at_least"),
        ({"radix_cache_backend": "third-party"}, "estimate"),
        ({"dllm_algorithm": "LowConfidence"}, "estimate"),
        ({"elastic_ep_backend": "mooncake"}, "at_most"),
    ],
)
def test_a_cache_that_sends_no_events_or_matches_in_another_way_is_not_exact(settings, accuracy):
    assert label(server(None, **settings)) == accuracy


def test_the_ids_of_the_loaded_adapters_are_found():
    routes = server(None, scheduler={"loaded_lora_ids": {"sql": "a" * 32}})
    assert discover(routes).options.adapter_ids == {"sql": "a" * 32}


def test_ranks_on_several_nodes_are_read_at_the_given_hosts_or_the_log_says_what_to_set(caplog):
    config = {"publisher": "zmq", "replay_endpoint": "tcp://*:5657"}
    routes = server(config, dp_size=4, enable_dp_attention=True, nnodes=4, pp_size=2)
    sources = discover(routes, node_hosts=("head.example", "fd00::2")).sources
    assert [(each.events, each.replay) for each in sources[1:3]] == [
        ("tcp://head.example:5558", "tcp://head.example:5658"),
        ("tcp://[fd00::2]:5559", "tcp://[fd00::2]:5659"),
    ]
    discover(server(config, dp_size=4, nnodes=2, pp_size=2))  # the first stage is on one node
    assert "node_hosts" not in caplog.text
    assert len(discover(routes).sources) == len(discover(routes).sources) == 4
    assert caplog.text.count("set `node_hosts`") == 1
    with pytest.raises(KvbusError, match="1 of the 2 nodes"):
        discover(routes, node_hosts=("head.example",))
    with pytest.raises(KvbusError, match="no scheme or port"):
        Options(node_hosts=("head.example:5557",))


def test_an_old_release_and_another_kind_of_server_are_named():
    with pytest.raises(KvbusError, match=r"SGLang 0\.5\.2 cannot"):
        discover({"/get_server_info": {"version": "0.5.2"}})
    with pytest.raises(KvbusError, match="root of an SGLang server"):
        discover({})


@pytest.mark.parametrize("replay_topic", [True, False])
def test_a_url_is_enough_and_the_taps_reports_survive_replay(processes, replay_topic, bus):
    prompt = list(range(128))
    with ZmqEngine(replay_topic=replay_topic) as engine:
        engine.publish(batch(stored(prompt), report(live=hashes(prompt)[:3])))
        config = {
            "publisher": "zmq",
            "endpoint": engine.events,
            "bind": True,
            "replay_endpoint": engine.replay,
        }
        with CannedServer(server(config)) as http, kvbus.connect(bus) as index:
            processes.start("bridge", f"sglang={http.url}", "--bus", bus)
            assert until(lambda: index.match(prompt, model="m")) == {http.name: 48}


@pytest.mark.parametrize(("version", "accuracy"), [("0.5.23", "at_most"), ("1.0.1", "exact")])
def test_a_release_that_hides_an_adapters_reload_is_not_exact(version, accuracy):
    found = discover_from("sglang", {"/server_info": server_info(version=version, enable_lora=True)})
    assert Sglang(stored(list(range(16))), **asdict(found.options)).status.accuracy == accuracy
