"""Real Envoy and the chart's pickers before two real vLLM servers on the CPU: make live-gateway-vllm"""

import os
from contextlib import ExitStack

import pytest

from gateway.gateways import WIRINGS
from gateway.installation import Installation
from gateway.traffic import converse
from gateway.workloads import vllm_engines
from support.manual import ROOT

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def installation():
    engines = vllm_engines(2, os.environ["VLLM"], os.environ["WEIGHTS"])
    with ExitStack() as stack:
        yield (made := Installation(stack, ROOT / "build/live-gateway-vllm", engines))
        assert not made.node.faults


@pytest.mark.parametrize("wiring", WIRINGS)
def test_each_prediction_is_what_the_engine_reports(installation, wiring):
    turns = []
    for _ in range(4):  # over both wirings this is more than the caches hold, so evictions count too
        talks = [converse(installation.envoys[wiring], turns=4, words=60) for _ in range(3)]
        turns += [turn for each in zip(*talks, strict=True) for turn in each]
    right = [turn for turn in turns if turn.predicted == turn.cached]
    later = [turn for turn in turns if turn.earlier_prompt]
    hits = [turn for turn in later if turn.cached >= turn.earlier_prompt // 32 * 32]
    print(
        f"\n{wiring}: {len(right)} of {len(turns)} predictions right; {len(hits)} of {len(later)} later turns hit"
    )
    assert (right, hits) == (turns, later)
