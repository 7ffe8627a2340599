"""Real Envoy and the chart's pickers before stand-in engines that are found as Pods: make live-gateway"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from router.live.processes import stop

from gateway.gateways import WIRINGS
from gateway.installation import Installation
from gateway.traffic import converse, steady_traffic
from gateway.workloads import stand_in_engines
from harness.waiting import until
from support.manual import ROOT
from support.serving import BLOCK

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def installation():
    with ExitStack() as stack:
        yield (made := Installation(stack, ROOT / "build/live-gateway", stand_in_engines(3)))
        assert not made.node.faults


def check_later_turns(installation, wiring):
    with ThreadPoolExecutor(3) as pool:
        talks = pool.map(lambda _: list(converse(installation.envoys[wiring], turns=4, words=300)), range(9))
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
    stop(installation.cluster.api_server)
    check_later_turns(installation, "original_dst")
    installation.cluster.start_api_server()


def test_the_bridge_then_follows_pods_again(installation):
    installation.roll("deployment/llama")
    check_later_turns(installation, "override_host")
