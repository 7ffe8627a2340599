"""The load that a running TensorRT-LLM server reports, if it was started with `return_perf_metrics`."""

from kvbus.plugin import EngineLoad, Http, read_gauges

_RUNNING, _WAITING = "trtllm_num_requests_running", "trtllm_num_requests_waiting"
_KV_USED = "trtllm_kv_cache_utilization"
_BLOCKS, _BLOCK_SIZE = "trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"


async def read(http: Http) -> dict[int, EngineLoad]:
    """The figures are not by rank. /metrics is left alone, as reading it empties a queue that others may want."""
    metrics = await http.text("/prometheus/metrics") or ""
    gauges = {
        name: value
        for name, _, value in read_gauges(metrics, _RUNNING, _WAITING, _KV_USED, _BLOCKS, _BLOCK_SIZE)
    }
    if _RUNNING not in gauges:
        return {}
    load = EngineLoad(
        running=int(gauges[_RUNNING]),
        waiting=int(gauges.get(_WAITING, 0)),
        kv_used=min(max(gauges[_KV_USED], 0.0), 1.0) if _KV_USED in gauges else None,
        capacity_tokens=int(gauges.get(_BLOCKS, 0) * gauges.get(_BLOCK_SIZE, 0)) or None,
    )
    return {0: load}
