"""The load that a running TensorRT-LLM server reports, given `return_perf_metrics` and `enable_iter_perf_stats`."""

from weakref import WeakKeyDictionary

from kvbus.plugin import EngineLoad, Http, KvbusError, read_gauges

_RUNNING, _WAITING = "trtllm_num_requests_running", "trtllm_num_requests_waiting"
_KV_USED = "trtllm_kv_cache_utilization"
_BLOCKS, _BLOCK_SIZE = "trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"

_last_pages: WeakKeyDictionary[Http, int] = WeakKeyDictionary()  # a hash of each engine's series


async def read(http: Http) -> dict[int, EngineLoad]:
    """The figures are not by rank. /metrics is left alone, as reading it empties a queue that others may want."""
    metrics = await http.text("/prometheus/metrics") or ""
    gauges = {
        name: value
        for name, _, value in read_gauges(metrics, _RUNNING, _WAITING, _KV_USED, _BLOCKS, _BLOCK_SIZE)
    }
    if _RUNNING not in gauges:
        return {}
    # With one front end the gauges are set only when a request finishes, which also moves a counter. Figures that
    # have not been set again must keep their age, so that routers stop trusting them.
    page = hash(tuple(line for line in metrics.splitlines() if line.startswith("trtllm_")))
    if _last_pages.get(http) == page:
        raise KvbusError("its gauges have not been set since they were last read")
    _last_pages[http] = page
    load = EngineLoad(
        running=int(gauges[_RUNNING]),
        waiting=int(gauges.get(_WAITING, 0)),
        kv_used=min(max(gauges[_KV_USED], 0.0), 1.0) if _KV_USED in gauges else None,
        capacity_tokens=int(gauges.get(_BLOCKS, 0) * gauges.get(_BLOCK_SIZE, 0)) or None,
    )
    return {0: load}
