"""The load that a running vLLM server reports."""

from collections import defaultdict
from typing import Any

from kvbus.plugin import EngineLoad, Http, read_gauges

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
KV_USED = "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"  # the second is its earlier name
CACHE = "vllm:cache_config_info"
_SLEEP = "vllm:engine_sleep_state"


async def read(http: Http) -> dict[int, EngineLoad]:
    ranks: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    metrics = await http.text("/metrics") or ""
    samples = list(read_gauges(metrics, RUNNING, WAITING, *KV_USED, CACHE, _SLEEP))
    rank_count = len({labels.get("engine") for name, labels, _ in samples if name == CACHE})
    for name, labels, value in samples:
        fields = ranks[int(labels.get("engine") or 0)]
        if name in (RUNNING, WAITING):
            fields["running" if name == RUNNING else "waiting"] = int(value)
        elif name in KV_USED:
            fields["kv_used"] = min(max(value, 0.0), 1.0)
        elif name == CACHE:
            fields["capacity_tokens"] = _capacity(labels, rank_count)
        elif labels.get("sleep_state") == "awake":
            fields["asleep"] = not value
    # Older releases have no gauge for it. The route exists only where the engine can be put to sleep.
    if not any("asleep" in fields for fields in ranks.values()) and (
        answer := await http.json("/is_sleeping")
    ):
        for rank in list(ranks) or [0]:
            ranks[rank]["asleep"] = bool(answer["is_sleeping"])
    return {rank: EngineLoad(**fields) for rank, fields in ranks.items()}


def _capacity(labels: dict[str, str], rank_count: int) -> int | None:
    if (tokens := labels.get("kv_cache_size_tokens", "")).isdecimal():
        return int(tokens)
    # A release without that label adds up the blocks of all its ranks, and gives the sum for each.
    blocks, size = labels.get("num_gpu_blocks", ""), labels.get("block_size", "")
    return int(blocks) * int(size) // rank_count if blocks.isdecimal() and size.isdecimal() else None
