"""The LiteLLM example before three stand-in engines of two ranks each: make live-litellm"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.ports import free_endpoint
from harness.processes import Processes
from support.serving import Server


def main(packages):
    with ExitStack() as stack:
        engines, bus = [Server(ranks=2) for _ in range(3)], free_endpoint()
        for engine in engines:
            stack.callback(engine.stop)
        processes = stack.enter_context(Processes(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        bridge = processes.bridge(bus, *({"engine": "vllm", "url": engine.url} for engine in engines))
        for engine in engines:
            bridge.wait_for_log(f"{engine.name}/0: live")
            bridge.wait_for_log(f"{engine.name}/1: live")
        # Without the second variable, importing LiteLLM fetches a price list.
        env = os.environ | {"PYTHONPATH": packages, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        printed = subprocess.check_output(
            [sys.executable, "examples/litellm_router.py", bus], env=env, text=True
        )
    turns = list(map(json.loads, printed.splitlines()))
    later = [turn["cached"] for turn in turns if turn["turn"]]
    used = {turn["deployment"] for turn in turns}
    print(
        f"{sum(map(bool, later))} of {len(later)} later turns found their cache, on {len(used)} of 3 engines"
    )
    ranks = {seen.headers.get("X-data-parallel-rank") for engine in engines for seen in engine.seen}
    print(f"the requests named the ranks {sorted(map(str, ranks))}")
    sys.exit(not (later and all(later) and len(used) > 1 and ranks == {"0", "1"}))


if __name__ == "__main__":
    main(sys.argv[1])
