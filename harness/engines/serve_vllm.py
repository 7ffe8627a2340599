"""Becomes vLLM on a CPU, with a small real model and kvbus's plugin, for the README. Arguments go to `vllm serve`."""

import os
import sys

from harness.engines.vllm import BLOCK_SIZE, CPU_VARIABLES, ENVIRONMENT
from harness.engines.vllm_with_tap import TAP

_ARGUMENTS = (
    "serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --enable-prompt-tokens-details "
    f"--enforce-eager --dtype float32 --max-model-len 4096 --block-size {BLOCK_SIZE}"
)
# The live runs have no network, and use vLLM's routes for developers.
_ONLY_FOR_LIVE_RUNS = ("HF_HUB_OFFLINE", "VLLM_SERVER_DEV_MODE")

if __name__ == "__main__":
    variables = {name: value for name, value in CPU_VARIABLES.items() if name not in _ONLY_FOR_LIVE_RUNS}
    variables["PYTHONPATH"] = str(TAP)
    program = str(ENVIRONMENT / "bin/vllm")
    os.execve(program, [program, *_ARGUMENTS.split(), *sys.argv[1:]], os.environ | variables)
