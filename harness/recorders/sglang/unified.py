"""Plays the scheduler, one request at a time, for UnifiedRadixCache."""

import itertools
from array import array

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.allocation import alloc_req_slots, retire_window
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import (
    checkpoint_kv_cache,
    evict_from_tree_cache,
    match_kv_cache,
    release_kv_cache,
)
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from harness.engines.sglang_on_cpu import kernel_stand_ins

from . import pools
from .cases import ADAPTERS, lora_id


def _hicache_settings(case):
    if not case.hicache:
        return {}
    kernel_stand_ins.install_for_hicache()
    return {
        "enable_hierarchical_cache": True,
        "hicache_ratio": 2,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
        "hicache_write_policy": case.hicache,
    }


class UnifiedEngine:
    """SGLang 1.0.1: UnifiedRadixCache, driven through real Req objects."""

    origin = "Req, UnifiedRadixCache, KV pools, allocators"
    cache_class = UnifiedRadixCache

    def __init__(self, case, change=lambda params: None):
        self.case = case
        self.settings = get_context().override_server_args(
            device="cpu", page_size=case.page_size, chunked_prefill_size=case.chunk, **_hicache_settings(case)
        )
        server_args = self.settings.install()
        self.rows = pools.request_rows(case)
        self.allocator = pools.allocator(case, self.rows)
        self.allocator.state = self.rows.state
        shape = StaticPoolShape(
            has_window=bool(case.window),
            has_state=bool(case.states),
            token_capacity=self.allocator.size,
            window=case.window or None,
            checkpoint_interval=64 if case.states else None,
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
            sliding_window_size=case.window or None,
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
        if case.hicache:
            self.cache.init_hicache(server_args, params)
        self.request_ids = itertools.count()

    def request(self, tokens, adapter=None, salt=None, extra_key=None):
        return Req(
            rid=str(next(self.request_ids)),
            origin_input_text="",
            origin_input_ids=array("q", tokens),
            sampling_params=SamplingParams(),
            lora_id=lora_id(adapter),
            cache_salt=salt,
            extra_key=extra_key,
        )

    def match(self, tokens, adapter=None, salt=None):
        """Return (tokens a new request would reuse, its full-attention prefix).

        Like any lookup in SGLang, this refreshes the LRU order and may split a node.
        """
        req = self.request(tokens, adapter, salt)
        result = match_kv_cache(req, self.cache, max_prefix_len=len(tokens) - 1)
        if self.case.hicache:  # it would load whatever it needs from the host
            (path,) = self.cache.tree_core.collect_path_info([result.best_match_node])
            return path[-1].path_end if path else 0, result.full_kv_hit_length
        return result.device_prefix_len, result.full_kv_hit_length

    def serve(self, prompt, output, adapter=None, salt=None, extra_key=None):
        """Run one request, yielding after each prefill chunk and at its end."""
        req = self.request(prompt, adapter, salt, extra_key)
        self.lora_names.register(req, adapter)
        req.init_next_round_input(self.cache)
        if self.case.hicache:
            self._load_from_host(req)
        req.lock = self.cache.lock(req.last_node)
        alloc_req_slots(self.cache.kv_storage(), self.rows.state, [req], self.cache)
        if req.prefix_len:
            reused = self.cache.path_device_indices(req.last_node)
            self._write(req, 0, reused)

        while req.prefix_len < len(prompt):
            req.extend_end = min(req.prefix_len + self.case.chunk, len(prompt))
            self._grow(req, req.prefix_len, req.extend_end)
            checkpoint_kv_cache(req, self.cache)
            self._finish_copies()
            yield

        # The last generated token is never fed back, so it gets no KV.
        req.output_ids.append(output[0])
        for token in output[1:]:
            length = req.kv.kv_committed_len
            if req.decode_batch_idx >= 1 and self.case.window:
                retire_window(req, length, self.cache, eviction_interval=128)
            self._grow(req, length, length + 1)
            req.decode_batch_idx += 1
            req.output_ids.append(token)
        req.finished_reason = FINISH_LENGTH(len(output))
        release_kv_cache(req, self.cache, checkpoint=True)
        self._finish_copies()
        yield

    def _load_from_host(self, req):
        lock = self.cache.lock(req.last_node)
        params = InitLoadBackParams(req.best_match_node, req.host_hit_length, req=req)
        loaded, req.last_node = self.cache.init_load_back(params)
        self.cache.unlock(lock)
        req.prefix_len += loaded
        req.kv.protect_prefix(req.prefix_len)
        self.cache.ready_to_load_host_cache()

    def _finish_copies(self):
        if self.case.hicache:
            self.cache.check_hicache_events()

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
