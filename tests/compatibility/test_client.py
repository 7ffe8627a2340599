"""A program that was written against a release runs on today's library, beside today's bridge."""

import sys

from compatibility.client import Client
from compatibility.folders import read
from compatibility.traffic import stand_ins, traffic_of
from harness.ports import free_endpoint


def test_a_released_client_gets_the_engines_answers(release, processes):
    bus = free_endpoint()
    with stand_ins(traffic_of(release)) as engines, Client(sys.executable, release, bus) as client:
        processes.bridge(bus, *(engine.table for engine in engines))
        assert client.ask("hashes") == read(release / "hashes.json")
        for engine in engines:
            status = engine.wait_for_bridge(client)
            assert (status.engine, status.model) == (engine.table["engine"], engine.model)
            client.check(engine, engine.play(engine.before + engine.after, client))
