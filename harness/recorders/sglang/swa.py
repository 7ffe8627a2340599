"""Plays the scheduler, one request at a time, for SWARadixCache. Token counts stand in for the KV pools."""

from array import array
from collections import defaultdict

import sglang
import torch
from sglang.srt.mem_cache import base_prefix_cache as params
from sglang.srt.mem_cache import swa_radix_cache
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from kvbus_sglang.releases import release_of

from .cases import ADAPTERS, lora_id


class _NoPool(swa_radix_cache.SWATokenToKVPoolAllocator):
    device = "cpu"

    def __init__(self):
        self.full_attn_allocator, self.full_to_swa_index_mapping = self, defaultdict(int)

    def free(self, *_):
        pass

    free_swa = set_full_to_swa_mapping = translate_loc_from_full_to_swa = free


def _load_adapters():
    """As far as a LoRA manager can be set up with no model."""
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.lora.lora_registry import LoRARef

    manager = object.__new__(LoRAManager)
    manager.init_lora_adapters()
    for name in ADAPTERS:
        manager.lora_refs[lora_id(name)] = LoRARef(lora_id=lora_id(name), lora_name=name, lora_path=name)


class SwaEngine:
    origin = "SWARadixCache (token counts stand in for the KV pools)"
    cache_class = swa_radix_cache.SWARadixCache

    def __init__(self, case):
        self.case, self.release = case, release_of(sglang.__version__)
        if case.scoped:
            _load_adapters()
        self.cache = swa_radix_cache.SWARadixCache(
            CacheInitParams(
                disable=False,
                req_to_token_pool=None,
                token_to_kv_pool_allocator=_NoPool(),
                page_size=case.page_size,
                is_eagle=case.eagle,
                enable_kv_cache_events=True,
                sliding_window_size=case.window,
            )
        )

    def _positions(self, tokens):
        return max(len(tokens) - self.case.eagle, 0) // self.case.page_size * self.case.page_size

    def _key(self, tokens, adapter, salt):
        tokens = tokens[: self._positions(tokens) + self.case.eagle]
        tokens = array("q", tokens) if self.release >= (0, 5, 13) else tokens
        return RadixKey(tokens, (salt or "") + (lora_id(adapter) or "") or None)

    def _match(self, tokens, adapter, salt):
        return self.cache.match_prefix(params.MatchPrefixParams(key=self._key(tokens, adapter, salt)))

    def match(self, tokens, adapter=None, salt=None):
        return len(self._match(tokens[:-1], adapter, salt).device_indices), None

    def _lock(self, hit):
        receipt = self.cache.inc_lock_ref(hit.last_device_node)
        return hit.last_device_node, receipt.to_dec_params() if hasattr(receipt, "to_dec_params") else receipt

    def serve(self, prompt, output, adapter=None, salt=None):
        """Run one request, yielding after each prefill chunk and at its end."""
        case, cache = self.case, self.cache
        hit = self._match(prompt[:-1], adapter, salt)
        lock, done = self._lock(hit), len(hit.device_indices)
        whole = prompt + output[:-1]
        for end in (*range(done + case.chunk, len(prompt), case.chunk), len(prompt), len(whole)):
            positions = self._positions(whole[:end])
            self._make_room(end - done)
            # A long decode frees the window KV behind it, so some of its pages are born as tombstones.
            behind = positions - case.window - case.page_size if end - len(prompt) > case.unit // 2 else 0
            insert = params.InsertParams(
                key=self._key(whole[:end], adapter, salt),
                value=torch.arange(positions),
                prev_prefix_len=done,
                swa_evicted_seqlen=max(behind, 0) // case.page_size * case.page_size,
            )
            cache.insert(insert)
            hit = self._match(whole[:end], adapter, salt)
            cache.dec_lock_ref(*lock)
            lock, done = self._lock(hit), len(hit.device_indices)
            yield
        cache.dec_lock_ref(*lock)

    def _make_room(self, tokens):
        cache = self.cache
        full = cache.full_evictable_size() + cache.full_protected_size() + tokens - self.case.pool
        window = cache.swa_evictable_size() + cache.swa_protected_size() + tokens - self.case.swa_pool
        if full > 0 or window > 0:
            cache.evict(params.EvictParams(num_tokens=max(full, 0), swa_num_tokens=max(window, 0)))

    def flush(self):
        self.cache.reset()

    def close(self):
        self.cache.sanity_check()
