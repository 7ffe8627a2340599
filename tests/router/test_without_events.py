"""`kvbus router URL URL`, before engines that have not been set up for kvbus."""

import asyncio

import pytest

from harness.ports import free_ports
from harness.waiting import until
from kvbus.base.errors import KvbusError
from kvbus.bridge.config import load
from kvbus.bridge.fleet.engine_kinds import with_its_engine
from kvbus.upstream.engine_http import open_http_client
from support.engines import CannedServer
from support.router import Router
from support.serving import Server
from support.sglang import server_info


def test_urls_alone_keep_each_conversation_on_its_engine(processes):
    with Server() as newer, Server(routes={"/version": {"version": "0.30.0"}}) as older:
        newer.events_on = False
        del older.routes["/kv_event_sources"]
        router = Router(processes, newer.url, older.url, f"http://127.0.0.1:{free_ports()}")
        router.wait_for(2, "unheard")
        assert {each["engine"] for each in router.workers().values()} == {"vllm"}
        for topic in "abcdef":
            turns = [router.complete(topic * 600 + "and then? " * turn) for turn in range(3)]
            assert len({each.headers["X-Kvbus-Worker"] for each in turns}) == 1
        assert newer.seen
        assert older.seen
        log = until(lambda: "cannot reach" in router.process.log and router.process.log)
    assert log.count("with kvbus's plugin in vllm") == 1
    assert log.lower().count("warning") == 1  # about the address where nothing runs


def cards(**more):
    return {"/v1/models": {"data": [{"id": "m"} | more]}}


def found_at(routes, settings=""):
    async def ask(url):
        with open_http_client() as client:
            return await with_its_engine(load(None, [url + settings]).instances[0], client)

    with CannedServer(routes) as server:
        return asyncio.run(ask(server.url))


@pytest.mark.parametrize(
    ("routes", "engine"),
    [
        (cards(owned_by="vllm"), "vllm"),
        (cards(owned_by="sglang"), "sglang"),
        (cards(owned_by="tensorrt_llm") | {"/version": {"version": "1.0.0"}}, "trtllm"),
        (cards() | {"/version": {"version": "0.30.0"}}, "vllm"),
        (cards() | {"/server_info": server_info()}, "sglang"),
        ({"/version": {"version": "1.3.0"}, "/server_info": {"tokens_per_block": 32}}, "trtllm"),
    ],
)
def test_each_engine_is_recognized(routes, engine):
    found = found_at(routes, ",name=w,version=9.9")
    assert (found.engine.name, found.name, found.options.version) == (engine, "w", "9.9")


@pytest.mark.parametrize(
    ("routes", "settings", "words"),
    [
        (cards(owned_by="another"), "", "no installed plugin .* ENGINE=URL"),
        ({"/v1/models": [1]}, "", "no installed plugin"),
        (cards(owned_by="sglang"), ",minimum_hit=4", "the options for sglang.*minimum_hit"),
    ],
)
def test_a_server_that_does_not_fit_is_refused_with_the_remedy(routes, settings, words):
    with pytest.raises(KvbusError, match=words):
        found_at(routes, settings)
