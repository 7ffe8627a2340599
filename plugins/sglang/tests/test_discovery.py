import asyncio
import json

import pytest

import kvbus
from kvbus.net.engine_http import EngineHttp, open_session
from kvbus.plugin import KvbusError, ZmqSource
from kvbus_sglang.engine import Sglang
from kvbus_sglang.options import Options
from support.engines import HttpEngine, ZmqEngine
from support.ports import free_endpoint
from support.sglang import hashes, report, stored
from support.vllm import batch
from support.waiting import until


def server(config, **settings):
    info = {"version": "1.0.1", "served_model_name": "m", "kv_events_config": config and json.dumps(config)}
    return {"/server_info": info | settings}


def discover(routes, **options):
    async def ask(url):
        async with open_session() as session:
            return await Sglang().discover(EngineHttp(session, url), Options(**options))

    with HttpEngine(routes) as running:
        return asyncio.run(ask(running.url))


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


def test_a_window_is_found_in_the_memory_report_or_the_architecture_and_the_user_has_the_last_word():
    pools = server(None, internal_states=[{"memory_usage": {"token_capacity_swa": 4096}}])
    named = server(None) | {"/model_info": {"architectures": ["GptOssForCausalLM"]}}
    assert [discover(routes).options.sliding_window for routes in (pools, named, server(None))] == [1, 1, 0]
    assert discover(pools, sliding_window=False).options.sliding_window is False


def test_an_old_release_and_another_kind_of_server_are_named():
    with pytest.raises(KvbusError, match=r"SGLang 0\.5\.2 cannot"):
        discover({"/get_server_info": {"version": "0.5.2"}})
    with pytest.raises(KvbusError, match="root of an SGLang server"):
        discover({})


@pytest.mark.parametrize("replay_topic", [True, False])
def test_a_url_is_enough_and_the_taps_reports_survive_replay(processes, replay_topic):
    prompt, bus = list(range(128)), free_endpoint()
    with ZmqEngine(replay_topic=replay_topic) as engine:
        engine.publish(batch(stored(prompt), report(live=hashes(prompt)[:3])))
        config = {
            "publisher": "zmq",
            "endpoint": engine.events,
            "bind": True,
            "replay_endpoint": engine.replay,
        }
        with HttpEngine(server(config)) as http, kvbus.connect(bus) as index:
            processes.start("bridge", f"sglang={http.url}", "--bus", bus)
            assert until(lambda: index.match(prompt, model="m")) == {http.name: 48}
