"""One host name that stands for several engines, or several bridges."""

import asyncio
import socket
from contextlib import ExitStack

import pytest

import kvbus
from harness.ports import free_ports
from harness.processes import toml
from harness.waiting import until, until_async
from kvbus.bridge.config import load
from kvbus.bridge.daemon import Bridge
from kvbus.net import dns
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, batch, stored, worker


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


async def test_one_entry_follows_all_the_addresses_of_a_name(addresses, tmp_path, bus, index):
    port = free_ports(3)
    routes = {
        "/v1/models": {"data": [{"id": MODEL}]},
        "/kv_event_sources": {
            "0": {"endpoint": f"tcp://*:{port + 1}", "replay_endpoint": f"tcp://*:{port + 2}"}
        },
    }
    entry = {"engine": "vllm", "url": f"http://pods.test:{port}", "follow_dns": True}
    (tmp_path / "kvbus.toml").write_text(toml({"bus": bus}, [entry]))

    with ExitStack() as stack:
        for ip in ("127.0.0.2", "127.0.0.3"):
            stack.enter_context(CannedServer(routes, port, ip))
            sockets = (f"tcp://{ip}:{port + 1}", f"tcp://{ip}:{port + 2}")
            stack.enter_context(ZmqEngine(*sockets, history=[batch(stored([1], A))]))
        bridge = asyncio.create_task(Bridge(load(tmp_path / "kvbus.toml")).run())
        for ips in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"], []):
            addresses[:] = ips
            expected = {f"{ip}:{port}": 16 for ip in ips}
            await until_async(lambda expected=expected: index.match(A + END, model=MODEL) == expected)
            assert [status.url for status in index.workers().values()] == [
                f"http://{name}" for name in expected
            ]
        bridge.cancel()
        await asyncio.wait([bridge])


def test_a_consumer_follows_all_the_addresses_of_a_name(addresses, processes, warm_engine):
    port = free_ports()
    with kvbus.connect(f"tcp://pods.test:{port}") as index:
        for ip in ("127.0.0.2", "127.0.0.3"):
            processes.bridge(f"tcp://{ip}:{port}", worker(warm_engine, ip, replay=True))
        with pytest.raises(TimeoutError, match="has no address"):
            index.wait_ready(timeout=0.5)
        for ips in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"]):
            addresses[:] = ips
            until(lambda ips=ips: index.match(A + END, model=MODEL) == dict.fromkeys(ips, 16))
