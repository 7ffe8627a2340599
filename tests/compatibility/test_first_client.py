"""A program that was written against the first release runs on today's library, beside today's bridge."""

import sys
from types import SimpleNamespace

from stored_data.folders import read
from stored_data.traffic import all_traffic, stand_ins

from compatibility import RELEASES


class Client:
    """The program, in a process of its own."""

    def __init__(self, processes, bus):
        self.ask = processes.launch(
            "client", sys.executable, RELEASES / "5c3beaf/client.py", bus, answers=True
        ).ask

    def workers(self):
        """As `Index.workers` does, so that `caught_up` can wait on this consumer too."""
        return {name: SimpleNamespace(**status) for name, status in self.ask("workers", {}).items()}

    def check(self, engine, probes):
        """Each of the library's ways to ask must give the engine's own answer."""
        hits = 0
        for probe in probes:
            prompt = {key: probe[key] for key in ("tokens", "adapter", "salt", "media")}
            answers = self.ask("cached", {"worker": engine.name, "model": engine.model} | prompt)
            assert answers == dict.fromkeys(answers, probe["cached_tokens"]), (engine.name, probe, answers)
            hits += probe["cached_tokens"] > 0
        assert hits, f"no probe of {engine.name} was a hit, so nothing was shown"


def test_a_released_client_gets_the_engines_answers(processes, bus):
    client = Client(processes, bus)
    with stand_ins(all_traffic()) as engines:
        processes.bridge(bus, *(engine.table for engine in engines))
        assert client.ask("hashes", {}) == read(RELEASES / "5c3beaf/hashes.json")
        for engine in engines:
            status = engine.wait_for_bridge(client)
            assert (status.engine, status.model) == (engine.table["engine"], engine.model)
            client.check(engine, engine.play(engine.before + engine.after, client))
