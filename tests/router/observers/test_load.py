"""The engines' load and the saturation gauge."""

import pytest

from harness.waiting import until
from kvbus.base.terms import EngineLoad
from kvbus.router.observers.load import saturation
from support.rig import MODEL
from support.router import finish

HALF_FULL = EngineLoad(running=8, kv_used=0.5)


@pytest.mark.parametrize(
    ("loads", "waiting_in_router", "expected"),
    [
        ([EngineLoad(kv_used=0.0), HALF_FULL], 0, 0.25),
        ([HALF_FULL, None], 0, 0.5),
        ([EngineLoad(running=8, waiting=10, kv_used=1.0)], 0, 2),
        ([HALF_FULL, HALF_FULL], 10, 1.5),
        ([None], 0, 0),
        ([], 5, 1),
    ],
)
def test_saturation_grows_with_the_caches_and_both_queues(loads, waiting_in_router, expected):
    assert saturation(loads, waiting_in_router) == pytest.approx(expected)


def test_the_metrics_follow_the_engines_reports_and_the_routers_queue(server, front):
    page = "".join(
        f'vllm:{name}{{engine="0",model_name="{MODEL}"}} {value}\n'
        for name, value in (
            ("num_requests_running", 3),
            ("num_requests_waiting", 1),
            ("kv_cache_usage_perc", 0.4),
        )
    )
    engine = server(routes={"/metrics": lambda: page})
    router = front([engine], "--set", "queue=first_come", "--set", "busy_requests=5")
    until(lambda: router.metric("engine_running_requests", model=MODEL) == 3)
    assert router.metric("engine_waiting_requests") == 1
    assert router.metric("engine_kv_used_ratio") == pytest.approx(0.4)
    assert router.metric("saturation", model=MODEL, role="aggregated") == pytest.approx(0.4)

    engine.fault = "hold"
    held = [router.send("POST", "/v1/completions", {"model": MODEL, "prompt": f"{n}"}) for n in range(8)]
    until(lambda: (waiting := router.metric("waiting")) and waiting + len(engine.seen) == 8)
    assert router.metric("saturation") == pytest.approx(0.4 + router.metric("waiting") / 5)
    engine.fault = None
    assert {finish(each).status for each in held} == {200}
