"""Plays the scheduler, one request at a time, for UnifiedRadixCache."""

import itertools
from array import array

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.allocation import retire_window
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import (
    checkpoint_kv_cache,
    evict_from_tree_cache,
    match_kv_cache,
    release_kv_cache,
)
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from .workload import ADAPTERS, lora_id


def window_allocator(case):
    """A real allocator over real pools of one tiny attention head."""
    sizes = {"size": case.pool, "size_swa": case.swa_pool, "page_size": case.page_size}
    shared = {**sizes, "dtype": torch.float16, "device": "cpu"}
    layers = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": [1]}
    pool = SWAKVPool(**shared, **layers, head_num=1, head_dim=8, enable_memory_saver=False)
    return SWATokenToKVPoolAllocator(**shared, kvcache=pool, need_sort=False)


class UnifiedEngine:
    """SGLang 1.0.1: UnifiedRadixCache, driven through real Req objects."""

    origin = "Req, UnifiedRadixCache, KV pools, allocators"

    def __init__(self, case, change=lambda params: None):
        self.case = case
        self.settings = get_context().override_server_args(
            device="cpu", page_size=case.page_size, chunked_prefill_size=case.chunk
        )
        self.settings.install()
        self.rows = ReqToTokenPool(4, case.pool, "cpu", enable_memory_saver=False)
        self.allocator = window_allocator(case)
        shape = StaticPoolShape(
            has_window=True,
            has_state=False,
            token_capacity=self.allocator.size,
            window=case.window,
            checkpoint_interval=None,
        )
        storage = kv_storage_of(self.rows, self.allocator, shape=shape)
        params = CacheInitParams(
            disable=False,
            req_to_token_pool=self.rows,
            token_to_kv_pool_allocator=self.allocator,
            page_size=case.page_size,
            is_eagle=case.eagle,
            enable_kv_cache_events=True,
            dynamo_kv_event_format=case.event_format == "dynamo",
            sliding_window_size=case.window,
            tree_slots=storage.tree_slots(),
            tree_core_backend=case.tree_core,
        )
        change(params)
        self.lora_names = params.kv_event_lora_names
        for adapter in ADAPTERS:
            self.lora_names.register(lora_id=lora_id(adapter), lora_name=adapter)
        self.cache = UnifiedRadixCache(params)
        if self.cache._tree_core_backend != case.tree_core:
            raise RuntimeError(f"SGLang fell back from the {case.tree_core} tree core")
        self.request_ids = itertools.count()

    def request(self, tokens, adapter=None, salt=None):
        return Req(
            rid=str(next(self.request_ids)),
            origin_input_text="",
            origin_input_ids=array("q", tokens),
            sampling_params=SamplingParams(),
            lora_id=lora_id(adapter),
            cache_salt=salt,
        )

    def match(self, tokens, adapter=None, salt=None):
        """Return (tokens a new request would reuse, its full-attention prefix).

        Like any lookup in SGLang, this refreshes the LRU order and may split a node.
        """
        req = self.request(tokens, adapter, salt)
        result = match_kv_cache(req, self.cache, max_prefix_len=len(tokens) - 1)
        return result.device_prefix_len, result.full_kv_hit_length

    def serve(self, prompt, output, adapter=None, salt=None):
        """Run one request, yielding after each prefill chunk and at its end."""
        req = self.request(prompt, adapter, salt)
        self.lora_names.register(req, adapter)
        req.init_next_round_input(self.cache)
        req.lock = self.cache.lock(req.last_node)
        self.rows.alloc([req])
        if req.prefix_len:
            reused = self.cache.path_device_indices(req.last_node)
            self._write(req, 0, reused)

        while req.prefix_len < len(prompt):
            req.extend_end = min(req.prefix_len + self.case.chunk, len(prompt))
            self._grow(req, req.prefix_len, req.extend_end)
            checkpoint_kv_cache(req, self.cache)
            yield

        # The last generated token is never fed back, so it gets no KV.
        req.output_ids.append(output[0])
        for token in output[1:]:
            length = req.kv.kv_committed_len
            if req.decode_batch_idx >= 1:
                retire_window(req, length, self.cache, eviction_interval=128)
            self._grow(req, length, length + 1)
            req.decode_batch_idx += 1
            req.output_ids.append(token)
        req.finished_reason = FINISH_LENGTH(len(output))
        release_kv_cache(req, self.cache, checkpoint=True)
        yield

    def _grow(self, req, start, end):
        """Give positions [start, end) KV slots; SGLang evicts to make room."""
        page = self.case.page_size
        if page == 1:
            evict_from_tree_cache(self.cache, end - start)
            slots = self.allocator.alloc(end - start)
        else:
            evict_from_tree_cache(self.cache, end - start + page)
            row = self.rows.req_to_token[req.kv.req_pool_idx]
            last = torch.tensor([int(row[start - 1]) if start else -1])
            before, after = torch.tensor([start]), torch.tensor([end])
            slots = self.allocator.alloc_extend(before, before, after, after, last, end - start)
        if slots is None:
            raise RuntimeError("the KV pool is too small for this request")
        self._write(req, start, slots)
        req.kv.set_row_len(end)

    def _write(self, req, start, slots):
        where = (req.kv.req_pool_idx, slice(start, start + len(slots)))
        self.rows.write(where, slots.int())

    def flush(self):
        """What POST /flush_cache does to these objects."""
        self.cache.reset()
        self.rows.clear()
        self.allocator.clear()

    def close(self):
        self.cache.sanity_check()
        self.settings.restore()
