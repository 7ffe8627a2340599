"""Each plugin's reading of its engine's load."""

import asyncio
import json

import pytest

from kvbus import EngineLoad, KvbusError
from kvbus.plugin.registry import installed


class Pages:
    url = "http://engine"

    def __init__(self, pages):
        self._pages = pages

    async def text(self, path):
        return self._pages.get(path)

    async def json(self, path):
        return json.loads(self._pages.get(path, "null"))


OLD_VLLM = """vllm:num_requests_running{engine="2",model_name="a}, \\"b"} 3.0
vllm:num_requests_running{engine="3",model_name="m"} 0.0
vllm:gpu_cache_usage_perc{engine="2",model_name="m"} 1.0000001
vllm:cache_config_info{block_size="16",engine="2",num_gpu_blocks="None"} 1.0
"""
# The Python front end gives each rank the sum of all ranks' blocks.
TWO_RANKS = """vllm:cache_config_info{{block_size="16",engine="0",{0}num_gpu_blocks="800"}} 1.0
vllm:cache_config_info{{block_size="16",engine="1",{0}num_gpu_blocks="800"}} 1.0
"""
SGLANG = {
    "loads": [{"dp_rank": 1, "num_running_reqs": 4, "token_usage": 0.5, "max_total_num_tokens": 900}, {}]
}
TRTLLM = """trtllm_num_requests_running{model_name="m"} 8.0
trtllm_num_requests_waiting{model_name="m"} 4.0
trtllm_kv_cache_utilization{model_name="m"} 0.2
trtllm_kv_cache_tokens_per_block{model_name="m"} 32.0
trtllm_kv_cache_max_blocks{model_name="m"} 1000.0
"""


@pytest.mark.parametrize(
    ("engine", "pages", "loads"),
    [
        ("vllm", {"/metrics": OLD_VLLM}, {2: EngineLoad(3, kv_used=1.0), 3: EngineLoad()}),
        *(
            (
                "vllm",
                {"/metrics": TWO_RANKS.format(label)},
                dict.fromkeys((0, 1), EngineLoad(capacity_tokens=tokens)),
            )
            for label, tokens in (("", 6400), ('kv_cache_size_tokens="5000",', 5000))
        ),
        ("vllm", {"/is_sleeping": '{"is_sleeping": true}'}, {0: EngineLoad(asleep=True)}),
        (
            "sglang",
            {"/v1/loads": json.dumps(SGLANG)},
            {1: EngineLoad(4, 0, 0.5, 900), 0: EngineLoad(kv_used=0.0)},
        ),
        ("trtllm", {"/prometheus/metrics": TRTLLM}, {0: EngineLoad(8, 4, 0.2, 32_000)}),
        *((engine, {}, {}) for engine in ("vllm", "sglang", "trtllm")),
    ],
)
def test_each_plugin_reads_its_engines_load_by_rank(engine, pages, loads):
    assert asyncio.run(installed().engine(engine).load(Pages(pages))) == loads


def test_trtllm_gauges_count_as_fresh_only_when_a_request_has_finished():
    pages = {"/prometheus/metrics": TRTLLM + "trtllm_request_success_total 1\nprocess_cpu_seconds_total 1\n"}
    http, load = Pages(pages), installed().engine("trtllm").load
    assert asyncio.run(load(http))
    pages["/prometheus/metrics"] = TRTLLM + "trtllm_request_success_total 1\nprocess_cpu_seconds_total 2\n"
    with pytest.raises(KvbusError, match="have not been set"):
        asyncio.run(load(http))
    pages["/prometheus/metrics"] = TRTLLM + "trtllm_request_success_total 2\n"
    assert asyncio.run(load(http))[0].running == 8
