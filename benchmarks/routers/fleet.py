"""The vLLM servers that every router is put before, and their own account of what they did."""

import base64
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import msgspec
import numpy as np
from live.servers import BUILD, MODEL, Processes, Server, call
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from benchmarks.routers.chats import ADAPTERS
from harness.waiting import until

BLOCK_SIZE = 32  # as `Server` sets it
_COUNTERS = {
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:prompt_tokens_cached_total": "cached_tokens",
    "vllm:request_success_total": "requests",
}


class Engine:
    def __init__(self, processes: Processes, weights: str, number: int, blocks: int) -> None:
        self.events_port, self.grpc_address = 5557 + 10 * number, f"127.0.0.1:{50051 + number}"
        # vllm-router's guide asks for the render routes and for whole sha256_cbor hashes.
        flags = ["--enable-scale-out", "--prefix-caching-hash-algo", "sha256_cbor"]
        flags += ["--middleware", "benchmarks.routers.smg_service.SmgService"]
        if weights == "llama":
            flags += ["--enable-lora", "--max-loras", str(len(ADAPTERS)), "--lora-target-modules", "o_proj"]
            flags += ["--lora-modules", *(f"{name}={BUILD / 'adapter'}" for name in ADAPTERS)]
        variables = {
            "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
            "PYTHONPATH": ".:build/smg-servicer",
            "SMG_SERVICE_ADDRESS": self.grpc_address,
            "SMG_VLLM_SERVICER_WARMUP": "off",  # its requests would be counted in the first run
        }
        self._server = Server(
            processes,
            weights,
            port=8000 + number,
            events=self.events_port,
            blocks=blocks,
            flags=flags,
            variables=variables,
        )
        self.url: str = self._server.url

    def counters(self) -> Counter[str]:
        with urlopen(f"{self.url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        totals: Counter[str] = Counter()
        for sample in (sample for family in families for sample in family.samples):
            if sample.name in _COUNTERS:
                totals[_COUNTERS[sample.name]] += int(sample.value)
        return totals

    def new_events(self) -> list[dict]:
        """The events since the last call."""
        payloads = (base64.b64decode(line["frames"][-1]) for line in self._server.new_batches())
        return [event for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]

    def clear(self) -> None:
        self.new_events()
        call(f"{self.url}/reset_prefix_cache", {})
        # An idle vLLM announces the reset only with its next step.
        call(f"{self.url}/v1/completions", {"model": MODEL, "prompt": "a", "max_tokens": 1})
        until(lambda: any(event["type"] == "AllBlocksCleared" for event in self.new_events()), "the reset")


def start_fleet(processes: Processes, weights: str, size: int, blocks: int) -> list[Engine]:
    _write_adapter(BUILD / "adapter")
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda number: Engine(processes, weights, number, blocks), range(size)))


def _write_adapter(folder: Path) -> None:
    """vLLM keeps adapters' blocks apart by name, so one set of zeros serves for all of them."""
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    shapes = {f"{layer}.lora_A.weight": (8, 128), f"{layer}.lora_B.weight": (128, 8)}
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
