"""SGLang's real pools and allocators for a case, with one tiny attention head and one tiny recurrent layer."""

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

_ROWS = 4
_HEADS = {"head_num": 1, "head_dim": 8, "enable_memory_saver": False}


def request_rows(case):
    """The table of running requests. For a recurrent model it also has the pool of states."""
    if not case.states:
        return ReqToTokenPool(_ROWS, case.pool, "cpu", enable_memory_saver=False)
    shape = Mamba2StateShape.create(
        tp_world_size=1, intermediate_size=8, n_groups=1, num_heads=1, head_dim=8, state_size=8, conv_kernel=4
    )
    return HybridReqToTokenPool(
        size=_ROWS,
        mamba_size=case.states,
        mamba_spec_state_size=_ROWS,
        row_width=case.pool,
        device="cpu",
        enable_memory_saver=False,
        cache_params=Mamba2CacheParams(shape=shape, layers=[2]),
        mamba_layer_ids=[2],
        enable_mamba_extra_buffer=False,
        enable_overlap_schedule=False,
    )


def allocator(case, rows):
    shared = {"size": case.pool, "dtype": torch.float16, "device": "cpu"}
    if not case.window:
        layers = {"full_attention_layer_ids": [1], "mamba_pool": rows.mamba_pool}
        pool = HybridLinearKVPool(**shared, **layers, **_HEADS, page_size=case.page_size)
        return TokenToKVPoolAllocator(**shared, kvcache=pool, need_sort=False)
    shared |= {"size_swa": case.swa_pool, "page_size": case.page_size}
    pool = SWAKVPool(**shared, **_HEADS, swa_attention_layer_ids=[0], full_attention_layer_ids=[1])
    return SWATokenToKVPoolAllocator(**shared, kvcache=pool, need_sort=False)
