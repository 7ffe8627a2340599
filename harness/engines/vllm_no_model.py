"""Runs a real vLLM 0.36 server with no model and no kernels: `python -m harness.engines.vllm_no_model serve ...`.

The HTTP server, the engine cores and their schedulers are vLLM's. Only the executor is a stand-in, which gives each
request the same token again and again. The GPU wheel's source runs this way on the CPU environment's packages.
"""

import os
import sys
from concurrent.futures import Future
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils import system_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

_TOKEN = 260
_ANSWERS = {
    "determine_available_memory": 1 << 24,
    "get_supported_kv_cache_layouts": ["LBHNC"],
    "get_supported_tasks": ("generate",),
    "supports_draft_weight_updates": False,
    "add_lora": True,
}


class NoModel(Executor):
    def _init_executor(self) -> None:
        self._prompt_left: dict[str, int] = {}

    def check_health(self) -> None:
        pass

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def execute_model(self, plan: Any, non_block: bool = False) -> Any:
        for name in plan.finished_req_ids:
            self._prompt_left.pop(name, None)
        for request in plan.scheduled_new_reqs:
            self._prompt_left[request.req_id] = len(request.prompt_token_ids) - request.num_computed_tokens
        for name, tokens in plan.num_scheduled_tokens.items():
            self._prompt_left[name] -= tokens
        names = list(plan.num_scheduled_tokens)
        output = ModelRunnerOutput(
            names, [[_TOKEN] if self._prompt_left[name] <= 0 else [] for name in names]
        )
        if not non_block:
            return output
        future: Future[Any] = Future()
        future.set_result(output)
        return future

    def collective_rpc(self, method: str, *_: Any, **__: Any) -> list[Any]:
        if method != "get_kv_cache_layer_configs":
            return [_ANSWERS.get(method)]
        spec = AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.float16
        )
        return [{"layer": FullAttentionManager.layer_config(spec)}]


def _skip_platform_setup(_platform: type, config: Any) -> None:
    config.parallel_config.worker_cls = "vllm.v1.worker.worker_base.WorkerBase"


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    # The engine cores are forked, so that they have these changes too.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    system_utils._maybe_force_spawn = lambda: None
    type(current_platform).check_and_update_config = classmethod(_skip_platform_setup)
    sys.argv += ["--distributed-executor-backend", f"{__spec__.name}.NoModel"]
    main()
