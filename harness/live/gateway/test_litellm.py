"""The LiteLLM example before three stand-in engines of two ranks each."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from harness import BUILD, ROOT
from harness.ports import free_endpoint
from support.serving import Server


def test_later_turns_find_their_cache_on_the_named_rank(processes):
    with ExitStack() as stack:
        engines, bus = [Server(ranks=2) for _ in range(3)], free_endpoint()
        for engine in engines:
            stack.callback(engine.stop)
        bridge = processes.bridge(bus, *({"engine": "vllm", "url": engine.url} for engine in engines))
        for engine in engines:
            bridge.wait_for_log(f"{engine.name}/0: live")
            bridge.wait_for_log(f"{engine.name}/1: live")
        # Without the second variable, importing LiteLLM fetches a price list.
        env = os.environ | {"PYTHONPATH": str(BUILD / "litellm"), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        printed = subprocess.check_output(
            [sys.executable, ROOT / "examples/litellm_router.py", bus], env=env, text=True
        )
    turns = list(map(json.loads, printed.splitlines()))
    later = [turn["cached"] for turn in turns if turn["turn"]]
    assert later
    assert all(later)
    assert len({turn["deployment"] for turn in turns}) > 1
    ranks = {seen.headers.get("X-data-parallel-rank") for engine in engines for seen in engine.seen}
    assert ranks == {"0", "1"}
