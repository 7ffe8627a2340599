"""Real Envoy and the chart's pickers before stand-in engines that are found as Pods."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.live.gateway.conversations import converse, steady_traffic
from harness.live.gateway.gateways import WIRINGS
from harness.live.gateway.installation import Installation
from harness.live.gateway.workloads import stand_in_engines
from harness.waiting import until
from support.serving import BLOCK


@pytest.fixture(scope="module")
def installation(shared_processes):
    with ExitStack() as stack:
        yield (made := Installation(stack, shared_processes, stand_in_engines(3)))
        assert not made.node.faults


def check_later_turns(installation, wiring):
    with ThreadPoolExecutor(3) as pool:
        talks = pool.map(lambda _: list(converse(installation.envoys[wiring], turns=4, length=300)), range(9))
        later = [turn for talk in talks for turn in talk if turn.earlier_prompt]
    hits = [turn for turn in later if turn.cached == turn.predicted == turn.earlier_prompt // BLOCK * BLOCK]
    print(f"\n{wiring}: {len(hits)} of {len(later)} later turns reached their cache, as predicted")
    assert hits == later


@pytest.mark.parametrize("wiring", WIRINGS)
def test_later_turns_reach_their_cache(installation, wiring):
    check_later_turns(installation, wiring)


@pytest.mark.parametrize(
    "workload", ["deployment/llama", "deployment/kvbus-picker", "statefulset/kvbus-bridge"]
)
def test_rolling_fails_no_request_and_cuts_no_stream(installation, workload):
    with steady_traffic(installation.envoys.values()) as turns:
        until(lambda: turns)
        installation.roll(workload)
    print(f"\n{workload}: {len(turns)} streams while it rolled, and none failed")


def test_requests_go_on_while_the_api_server_is_down(installation):
    installation.cluster.api_server.stop()
    check_later_turns(installation, "original_dst")
    installation.cluster.start_api_server()


def test_the_bridge_then_follows_pods_again(installation):
    installation.roll("deployment/llama")
    check_later_turns(installation, "override_host")
