"""`kvbus report --bus` beside a round robin over simulated engines, whose own answers give the truth."""

import pytest

from harness.client import complete
from harness.waiting import caught_up
from harness.waste import TrueWaste, chats, end_audit, start_audit
from kvbus.sim.spec import EngineSpec
from support.rig import MODEL
from support.serving import BLOCK, Server, tokenize


def test_the_audit_finds_the_waste_that_the_engines_answers_show(processes, bus, index, tmp_path):
    small = EngineSpec(block_size=BLOCK, blocks=200)
    with Server(engine=small) as first, Server(engine=small) as second:
        engines = {"a": first, "b": second}
        tables = [{"name": name, "engine": "vllm", "url": each.url} for name, each in engines.items()]
        processes.bridge(bus, *tables, heartbeat=0.01)

        def wait_for_events():
            for name, engine in engines.items():
                caught_up(index, name, engine.ranks[0].sequence)

        truth = TrueWaste(BLOCK, tokenize)
        for number, body in enumerate(chats(1, count=12, turns=6, turn_words=20)):
            if number == 10:  # the audit starts on caches that are warm
                wait_for_events()
                audit = start_audit(processes, bus, "--html", tmp_path / "audit.html")
                truth.computed_tokens = truth.wasted_tokens = 0
            truth.add(body, complete((first, second)[number % 2].url, body | {"model": MODEL}))
        wait_for_events()
        found = end_audit(audit)
    again = found["computed_again"]
    assert min(again["elsewhere"], again["evicted"], found["set_aside"]["snapshots"]) > 0
    assert sum(again.values()) == pytest.approx(truth.wasted_tokens, rel=0.1)
    assert found["computed_tokens"] == pytest.approx(truth.computed_tokens, rel=0.1)
    assert '"source":"bus"' in (tmp_path / "audit.html").read_text()
