"""The vLLM servers that every router is put before, and their own account of what they did."""

from collections import Counter

from benchmarks.routers.chats import ADAPTERS
from harness.client import metric
from harness.engines.server import MODELS
from harness.engines.vllm import Vllm
from harness.processes import Processes

_COUNTERS = {
    "prompt_tokens": "vllm:prompt_tokens_total",
    "cached_tokens": "vllm:prompt_tokens_cached_total",
    "requests": "vllm:request_success_total",
}


class Engine(Vllm):
    def __init__(self, processes: Processes, weights: str, number: int, blocks: int) -> None:
        self.grpc_address = f"127.0.0.1:{50051 + number}"
        # vllm-router's guide asks for the render routes and for whole sha256_cbor hashes.
        flags = ["--enable-scale-out", "--prefix-caching-hash-algo", "sha256_cbor"]
        flags += ["--middleware", "benchmarks.routers.smg_service.SmgService"]
        if weights == "llama":
            flags += ["--enable-lora", "--max-loras", str(len(ADAPTERS)), "--lora-target-modules", "qkv_proj"]
            # vLLM keeps adapters' blocks apart by name, so one set of weights serves for all of them.
            flags += ["--lora-modules", *(f"{name}={MODELS / 'adapter'}" for name in ADAPTERS)]
        variables = {
            "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
            "PYTHONPATH": ".:build/smg-servicer",
            "SMG_SERVICE_ADDRESS": self.grpc_address,
            "SMG_VLLM_SERVICER_WARMUP": "off",  # its requests would be counted in the first run
        }
        super().__init__(processes, weights, number=number, blocks=blocks, flags=flags, variables=variables)

    def counters(self) -> Counter[str]:
        return Counter({key: int(metric(self.url, name)) for key, name in _COUNTERS.items()})


def start_fleet(processes: Processes, weights: str, size: int, blocks: int) -> list[Engine]:
    started = [Engine(processes, weights, number, blocks) for number in range(size)]
    return [engine.wait() for engine in started]
