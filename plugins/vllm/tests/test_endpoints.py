"""Servers that do not report their event endpoints. The default ports are moved, so that tests can run together."""

import asyncio
import re
import tomllib
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from harness.ports import free_endpoint
from harness.waiting import until_async
from kvbus.bridge.config import load
from kvbus.bridge.daemon import Bridge
from kvbus.bridge.engines import instance
from kvbus.plugin import Prompt
from kvbus_vllm import discovery
from support.doctoring import StandIn, config, doctor
from support.rig import MODEL

PROMPT = list(range(300, 330))


def port(address):
    return urlsplit(address).port


def settings_in(fix):
    return tomllib.loads("\n".join(re.findall(r"`(\w+ = .+?)`", fix)))


@pytest.fixture
def servers(monkeypatch):
    """Two servers on one host. The first has the default ports."""
    with StandIn() as first, StandIn() as second:
        for server in first, second:
            del server.routes["/kv_event_sources"]
        monkeypatch.setattr(discovery, "_HTTP_PORT", port(first.url))
        monkeypatch.setattr(discovery, "_EVENTS", f"tcp://*:{port(first.zmq.events)}")
        monkeypatch.setattr(discovery, "_REPLAY", f"tcp://*:{port(first.zmq.replay)}")
        yield first, second


@asynccontextmanager
async def running(*arguments):
    bridge = Bridge(load(None, arguments, free_endpoint()))
    task = asyncio.create_task(bridge.run())
    try:
        yield bridge
    finally:
        task.cancel()
        await asyncio.wait([task])


async def labels_become(bridge, *expected):
    def labels():
        found = bridge.descriptions().values()
        return sorted(each.accuracy if each.state == "live" else each.state for each in found if each)

    await until_async(lambda: labels() == sorted(expected))


async def test_the_server_on_the_default_port_is_believed(servers):
    async with running(servers[0].argument) as bridge:
        await labels_become(bridge, "exact")


@pytest.mark.parametrize("order", [1, -1])
async def test_an_assumed_endpoint_is_never_shared_and_a_routed_prompt_confirms_it(servers, order):
    first, second = servers
    second_by_name = second.argument.replace("127.0.0.1", "localhost")
    async with running(*[first.argument, second_by_name][::order]) as bridge:
        await labels_become(bridge, "estimate", "unheard")
        assert list(bridge.publisher.workers) == [first.name]
        assert "events=PORT" in bridge.instances[f"localhost:{port(second.url)}"].problem
        bridge.routed(first.name, Prompt(PROMPT), ())
        first.serve(PROMPT)
        await labels_become(bridge, "exact", "unheard")


async def test_another_servers_events_confirm_nothing(servers):
    first, second = servers
    async with running(second.argument) as bridge:
        await labels_become(bridge, "estimate")
        bridge.routed(second.name, Prompt(PROMPT), ())
        bridge.routed("a worker of another bridge", Prompt(PROMPT), ())
        first.serve(PROMPT)
        worker = bridge.publisher.workers[second.name]
        await until_async(lambda: worker.counters["batches"])
        bridge.instances[second.name].tick(0.0)
        assert "assumed" in worker.doubts[0]


def test_with_their_ports_both_are_exact(servers):
    first, second = servers
    told = f"{second.argument},events={port(second.zmq.events)},replay={port(second.zmq.replay)}"

    async def check():
        async with running(first.argument, told) as bridge:
            await labels_become(bridge, "exact", "exact")

    asyncio.run(check())
    report = doctor(first.argument, told, "--probe")
    assert (report.faults, report.warnings) == (set(), set())


def test_the_doctor_sees_a_shared_or_assumed_endpoint(servers, monkeypatch):
    first, second = servers
    assert doctor(first.argument, second.argument, wait=0.1).faults == {"shared_endpoint"}
    wrong = doctor(second.argument, "--probe", wait=0.5)
    assert "may be another engine's" in wrong["assumed_endpoint"]["text"]
    monkeypatch.setattr(discovery, "_HTTP_PORT", 8000)
    assert first.zmq.events in doctor(first.argument, "--probe")["assumed_endpoint"]["fix"]


@pytest.fixture
def two_ranks():
    with StandIn() as server, StandIn() as other_rank:
        server.routes["/kv_event_sources"] = {"0": server.source, "1": other_rank.source}
        yield server


def test_the_port_of_one_rank_does_not_make_the_whole_server_exact(two_ranks):
    told = f"{two_ranks.argument},events={two_ranks.zmq.events},replay={two_ranks.zmq.replay}"

    async def check():
        async with running(told) as bridge:
            await labels_become(bridge, "estimate")
            assert "`ranks`" in bridge.publisher.workers[two_ranks.name].doubts[0]

    asyncio.run(check())
    assert "`ranks = 2`" in doctor(told, wait=0.5)["unread_ranks"]["fix"]


@pytest.mark.parametrize("code", ["unreachable", "no_replay"])
def test_the_advice_for_wrong_ports_covers_every_rank(two_ranks, code, tmp_path):
    reported = two_ranks.routes["/kv_event_sources"].values()
    right = [each["endpoint"].replace("*", "127.0.0.1") for each in reported]
    events = right if code == "no_replay" else [free_endpoint(), free_endpoint()]
    worker = {"engine": "vllm", "url": two_ranks.url, "events": events}
    fix = doctor(*config(tmp_path, worker), wait=0.5)[code]["fix"]
    report = doctor(*config(tmp_path, worker | settings_in(fix)), wait=0.5)
    assert (report.faults, report.warnings) == (set(), {"silent"})


def test_the_advice_for_an_engine_that_connects_to_the_default_port_works(monkeypatch, tmp_path):
    with StandIn(connect=True) as engine:
        del engine.routes["/kv_event_sources"]
        monkeypatch.setattr(discovery, "_EVENTS", f"tcp://*:{port(engine.zmq.events)}")
        monkeypatch.setattr(discovery, "_REPLAY", f"tcp://*:{port(engine.zmq.replay)}")
        worker = {"engine": "vllm", "url": engine.url}
        fix = doctor(*config(tmp_path, worker), wait=0.1)["both_connect"]["fix"]
        report = doctor(*config(tmp_path, worker | settings_in(fix)), "--probe")
    assert (report.faults, report.warnings) == (set(), set())


def test_the_advice_for_binding_the_engines_port_on_every_interface_works(servers, tmp_path):
    worker = {"engine": "vllm", "url": servers[1].url}
    wrong = {"events": servers[1].zmq.events.replace("127.0.0.1", "0.0.0.0"), "bind": True}
    fix = doctor(*config(tmp_path, worker | wrong))["both_bind"]["fix"]
    assert doctor(*config(tmp_path, worker | settings_in(fix)), "--probe").faults == set()


def test_a_mistyped_port_is_not_given_another_servers(servers):
    first, second = servers
    fix = doctor(f"{second.argument},events={free_endpoint()}", wait=0.1)["unreachable"]["fix"]
    assert first.zmq.events not in fix


def test_a_running_bridge_is_not_taken_for_an_engine_that_connects(servers, processes, monkeypatch):
    silent = free_endpoint()
    monkeypatch.setattr(discovery, "_EVENTS", f"tcp://*:{port(silent)}")
    bridge = processes.bridge(free_endpoint(), {"engine": "vllm", "model": MODEL, "events": silent})
    bridge.wait_for_log("publishing on")
    report = doctor(servers[0].argument, wait=0.1)
    assert report.faults == {"events_off"}
    assert f'"replay_endpoint":"{discovery._REPLAY}"' in report["events_off"]["fix"]


def test_the_advised_replay_port_is_where_the_bridge_looks(servers, monkeypatch):
    replay = f"tcp://*:{port(free_endpoint())}"
    monkeypatch.setattr(discovery, "_REPLAY", replay)
    assert f'"replay_endpoint":"{replay}"' in doctor(servers[0].argument, wait=0.1)["no_replay"]["fix"]


def test_a_port_that_the_engine_picked_is_connected_to():
    with StandIn() as engine:
        engine.source["endpoint"] = engine.zmq.events  # as it reports tcp://*:0 with VLLM_HOST_IP=127.0.0.1
        assert "probe" in doctor(engine.argument, "--probe")


async def test_a_worker_that_stays_connecting_gets_a_warning(servers, monkeypatch, caplog):
    monkeypatch.setattr(instance, "_LONGEST_CONNECTING", 0.0)
    silent = free_endpoint()
    async with running(f"{servers[1].argument},events={silent}"):
        await until_async(lambda: f"still no connection with {silent}" in caplog.text)
