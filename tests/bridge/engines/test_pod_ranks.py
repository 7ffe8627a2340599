"""Data-parallel ranks in a later Pod, whose flags may or may not subtract the ranks of the Pods before it."""

from dataclasses import replace

import pytest

from harness.ports import free_ports
from kvbus.bridge.config import instance_config
from kvbus.bridge.engines.discovery import discover, http_of, sources_of
from kvbus.upstream.engine_http import open_http_client
from support.engines import CannedServer, ZmqEngine

THIRD_RANK = {
    "/v1/models": {"data": [{"id": "m"}]},
    "/version": {"version": "0.30.0"},
    "/metrics": 'vllm:num_requests_running{engine="2"} 0\n',
}


@pytest.mark.parametrize("added", [0, 2])
async def test_a_rank_is_read_where_it_publishes(added):
    port = free_ports(5)
    # With nothing added, the replay socket is at the port where the events might otherwise be.
    events, replay = (f"tcp://127.0.0.1:{port + added + offset}" for offset in (0, 2))
    with ZmqEngine(events, replay), CannedServer(THIRD_RANK) as server, open_http_client() as client:
        table = {"engine": "vllm", "url": server.url, "events": port, "replay": port + 2}
        config = replace(instance_config(table, "worker"), rank_in_pod=0)
        [source] = sources_of(config, await discover(config, http_of(config, client)))
    assert (source.events, source.replay, source.assumed) == (events, replay, False)
