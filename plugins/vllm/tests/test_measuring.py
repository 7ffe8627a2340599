"""The rules that `kvbus doctor --probe` finds, and that the options which it gives make the label true."""

import pytest

from kvbus_vllm.dialect import VllmDialect
from kvbus_vllm.measuring import measure
from support.doctoring import StandIn, doctor
from support.vllm import END, A, B, Vllm, batch, removed, stored


@pytest.mark.parametrize("minimum", [4, 20])
def test_a_minimum_hit(minimum):
    with StandIn(report=lambda hit: hit * (hit > minimum)) as engine:
        report = doctor(engine.argument, "--probe")
        assert f"`minimum_hit = {minimum}`" in report["hidden_rule"]["fix"]
        told = doctor(f"{engine.argument},minimum_hit={minimum}", "--probe", wait=2)
    assert (told.faults, told.warnings) == (set(), set())


@pytest.mark.parametrize(("drops", "setting"), [(4, "`eagle = true`"), (0, "`eagle = false`")])
def test_whether_the_last_block_is_given_up(drops, setting):
    with StandIn(report=lambda hit: max(hit - drops, 0)) as engine:
        report = doctor(f"{engine.argument},version=0.34.0,speculative=true", "--probe")
    assert setting in report["hidden_rule"]["fix"]
    assert report.faults == set()  # the worker says `at_most`, which is true


def test_a_layout_is_named_instead_of_the_wiring():
    sparse = stored([5], A[:12], block_size=4, group_idx=1, kv_cache_spec_kind="chunked_local_attention")
    with StandIn(history=[batch(sparse)]) as engine:
        report = doctor(engine.argument, "--probe", wait=1)
    assert "chunked attention" in report["probe_differs"]["text"]
    assert "`chunk_size = 8192`" in report["probe_differs"]["fix"]
    assert report.faults == set()


@pytest.mark.parametrize(("mode", "expected"), [("full", (0, "at_least")), ("incremental", (32, "exact"))])
def test_a_request_for_full_reports_stops_the_counting_of_copies(mode, expected):
    rig = Vllm(stored([1, 2], A + B))
    rig.worker.notice(VllmDialect().notices({"vllm_xargs": {"kv_cache_report_mode": mode}}))
    rig.send(stored([1, 2], A + B), removed(2, 1))
    assert (rig.match(A + B + END), rig.status.accuracy) == expected


@pytest.mark.parametrize(
    ("kind", "drops", "setting"),
    [
        ("mla_attention", 0, {"minimum_hit": 0}),
        ("mamba", 0, {"batch_invariant": False}),
        ("mamba", 1, {"batch_invariant": True}),
    ],
)
async def test_the_probe_answers_a_doubt(kind, drops, setting):
    class Worker:
        block_size = 16
        reasons = Vllm(
            stored([1, 2], A + B, kv_cache_spec_kind=kind), **dict.fromkeys(setting)
        ).status.reasons

        def new_tokens(self, count):
            return [0] * count

        async def serve(self, tokens):
            return (len(tokens) - 1) // 16 * 16, (len(tokens) - 1 - drops) // 16 * 16

    assert [each.options for each in await measure(Worker())] == [setting]
