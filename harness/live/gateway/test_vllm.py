"""Real Envoy and the chart's pickers before two real vLLM servers on the CPU."""

from contextlib import ExitStack

import pytest

from harness.engines.vllm import BLOCK_SIZE
from harness.live.gateway.conversations import converse
from harness.live.gateway.gateways import WIRINGS
from harness.live.gateway.installation import Installation
from harness.live.gateway.workloads import vllm_engines


@pytest.fixture(scope="module")
def installation(shared_processes):
    with ExitStack() as stack:
        yield (made := Installation(stack, shared_processes, vllm_engines(2)))
        assert not made.node.faults


@pytest.mark.parametrize("wiring", WIRINGS)
def test_each_prediction_is_what_the_engine_reports(installation, wiring):
    turns = []
    for _ in range(4):  # over both wirings this is more than the caches hold, so evictions count too
        talks = [converse(installation.envoys[wiring], turns=4, length=60) for _ in range(3)]
        turns += [turn for each in zip(*talks, strict=True) for turn in each]
    right = [turn for turn in turns if turn.predicted == turn.cached]
    later = [turn for turn in turns if turn.earlier_prompt]
    hits = [turn for turn in later if turn.cached >= turn.earlier_prompt // BLOCK_SIZE * BLOCK_SIZE]
    print(
        f"\n{wiring}: {len(right)} of {len(turns)} predictions right; {len(hits)} of {len(later)} later turns hit"
    )
    assert (right, hits) == (turns, later)
