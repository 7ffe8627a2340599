"""A fleet that changes while the bridge runs."""

import asyncio
import socket
from contextlib import ExitStack

import pytest

import kvbus
from harness.ports import free_endpoint, free_ports
from harness.processes import kvbus as run_kvbus
from harness.processes import toml
from harness.waiting import caught_up, until, until_async
from kvbus.bridge.config import load
from kvbus.bridge.daemon import Bridge
from kvbus.net import dns
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, B, batch, stored, worker


@pytest.fixture
def addresses(monkeypatch):
    """What the name pods.test resolves to, in this process."""
    found, real = [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host != "pods.test":
            return real(host, *arguments, **options)
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [each for ip in found for each in real(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(dns, "INTERVAL", 0.02)
    return found


def test_editing_the_config_adds_and_removes_workers_and_leaves_the_others_alone(processes):
    bus = free_endpoint()
    with ZmqEngine() as a, ZmqEngine() as b, kvbus.connect(bus) as index:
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
        until(
            lambda: b.publish(batch(stored([1], A))) or "b" not in index.workers()
        )  # kind 2: events still come
        a.publish(batch())
        assert caught_up(index, "a", 2).accuracy == "exact"
        assert index.match(A + END, model=MODEL) == {"a": 16}


def test_an_engine_that_is_loading_is_waited_for_and_a_broken_one_spoils_no_other(processes):
    bus, port = free_endpoint(), free_ports()

    def routes(**source):
        return {"/v1/models": {"data": [{"id": MODEL}]}, "/kv_event_sources": {"0": source}}

    with ZmqEngine() as engine, CannedServer(routes(endpoint="tcp://*:1", replay_endpoint="5558")) as broken:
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


def test_one_entry_follows_all_the_addresses_of_a_name(addresses, tmp_path):
    bus, port = free_endpoint(), free_ports(3)
    routes = {
        "/v1/models": {"data": [{"id": MODEL}]},
        "/kv_event_sources": {
            "0": {"endpoint": f"tcp://*:{port + 1}", "replay_endpoint": f"tcp://*:{port + 2}"}
        },
    }
    entry = {"engine": "vllm", "url": f"http://pods.test:{port}", "follow_dns": True}
    (tmp_path / "kvbus.toml").write_text(toml({"bus": bus}, [entry]))

    async def scenario(index):
        bridge = asyncio.create_task(Bridge(load(tmp_path / "kvbus.toml")).run())
        for ips in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"], []):
            addresses[:] = ips
            expected = {f"{ip}:{port}": 16 for ip in ips}
            await until_async(lambda expected=expected: index.match(A + END, model=MODEL) == expected)
            assert [status.url for status in index.workers().values()] == [
                f"http://{name}" for name in expected
            ]
        bridge.cancel()

    with ExitStack() as stack:
        for ip in ("127.0.0.2", "127.0.0.3"):
            stack.enter_context(CannedServer(routes, port, ip))
            sockets = (f"tcp://{ip}:{port + 1}", f"tcp://{ip}:{port + 2}")
            stack.enter_context(ZmqEngine(*sockets, history=[batch(stored([1], A))]))
        asyncio.run(scenario(stack.enter_context(kvbus.connect(bus))))


def test_a_consumer_follows_all_the_addresses_of_a_name(addresses, processes):
    port = free_ports()
    with (
        ZmqEngine(history=[batch(stored([1], A))]) as engine,
        kvbus.connect(f"tcp://pods.test:{port}") as index,
    ):
        for ip in ("127.0.0.2", "127.0.0.3"):
            processes.bridge(f"tcp://{ip}:{port}", worker(engine, ip, replay=True))
        with pytest.raises(TimeoutError, match="has no address"):
            index.wait_ready(timeout=0.5)
        for ips in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"]):
            addresses[:] = ips
            until(lambda ips=ips: index.match(A + END, model=MODEL) == dict.fromkeys(ips, 16))


def test_kinds_3_and_10_an_operator_can_clear_an_adapter_or_a_worker(bus_address, processes):
    history = [batch(stored([1], A), stored([2], A, lora_name="sql"), stored([3], A, lora_name="chat"))]
    with (
        ZmqEngine(history=history) as a,
        ZmqEngine(history=history) as b,
        kvbus.connect(bus_address) as index,
    ):
        processes.bridge(bus_address, worker(a, "a", replay=True), worker(b, "b", replay=True))

        def holders():
            return [
                "".join(sorted(index.match(A + END, MODEL, adapter))) for adapter in (None, "sql", "chat")
            ]

        until(lambda: holders() == ["ab", "ab", "ab"])
        assert run_kvbus("reset", "a", "--adapter", "sql", "--bus", bus_address).returncode == 0
        a.publish(
            batch(stored([4], B, parent=2, lora_name="sql"))
        )  # must not bring the old weights' block back
        caught_up(index, "a", 2)
        assert holders() == ["ab", "b", "ab"]
        assert run_kvbus("reset", "b", "--bus", bus_address).stdout == "b: cleared\n"
        until(lambda: holders() == ["a", "", "a"])
        assert (
            "no worker is named 'c'; use one of: a, b" in run_kvbus("reset", "c", "--bus", bus_address).stderr
        )
