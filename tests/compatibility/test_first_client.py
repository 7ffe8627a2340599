"""A program that was written against the first release runs on today's library, beside today's bridge."""

from stored_data.folders import read
from stored_data.traffic import all_traffic, stand_ins

from compatibility import RELEASES
from compatibility.client import Client


def test_a_released_client_gets_the_engines_answers(processes, bus):
    with stand_ins(all_traffic()) as engines, Client(bus) as client:
        processes.bridge(bus, *(engine.table for engine in engines))
        assert client.ask("hashes") == read(RELEASES / "5c3beaf/hashes.json")
        for engine in engines:
            status = engine.wait_for_bridge(client)
            assert (status.engine, status.model) == (engine.table["engine"], engine.model)
            client.check(engine, engine.play(engine.before + engine.after, client))
