"""Watches vLLM's pools of blocks. It needs none of vLLM's own events, which cost more to make than all of this."""

from typing import Any

from kvbus_vllm_tap.common.errors import TapError
from kvbus_vllm_tap.messages import TierName
from kvbus_vllm_tap.mirror import Mirror
from kvbus_vllm_tap.watching import Watcher


class PoolEvictions:
    """Follows what leaves one `BlockPool`. An eviction is only noted at first, as there is one for each block."""

    def __init__(self, pool: Any, tier: TierName, mirror: Mirror, watcher: Watcher) -> None:
        self._pool = pool
        self._tier = tier
        self._mirror = mirror
        self._removed: list[bytes] = []
        self._announce = pool._emit_block_removed_events
        watcher.after(pool, "reset_prefix_cache", self._after_reset)

    def start(self) -> None:
        """From now on `collect` must be called regularly, until `stop`."""
        makes_events = self._pool.enable_kv_cache_events
        self._pool._emit_block_removed_events = (
            self._note_and_announce if makes_events else self._removed.extend
        )

    def collect(self) -> None:
        """Bring the mirror up to date. A block that still has a copy, or has one again, has not gone."""
        if self._removed:
            cached = self._pool.cached_block_hash_to_block._cache
            self._mirror.evict(self._tier, [key for key in self._removed if key not in cached])
            self._removed.clear()

    def stop(self) -> None:
        self._pool._emit_block_removed_events = self._announce

    def _note_and_announce(self, keys: list[bytes]) -> None:
        self._removed += keys
        self._announce(keys)

    def _after_reset(self, succeeded: bool) -> None:
        if succeeded:
            self._mirror.clear(self._tier)


class GpuPool(PoolEvictions):
    def __init__(self, pool: Any, mirror: Mirror, watcher: Watcher) -> None:
        super().__init__(pool, "gpu", mirror, watcher)
        self._hash_size: int = pool.hash_block_size
        watcher.after(pool, "cache_full_blocks", self._after_full_blocks)
        watcher.after(pool, "cache_partial_block", self._after_partial_block)

    def collect(self) -> None:
        super().collect()
        if len(self._mirror.gpu) != len(self._pool.cached_block_hash_to_block):
            raise TapError("the cache has changed in a way that it cannot follow")

    def _after_full_blocks(
        self,
        _result: None,
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        *_: Any,
        **__: Any,
    ) -> None:
        # A window or Mamba group skips some blocks, and those have no hash for their own end.
        step = block_size // self._hash_size
        if num_full_blocks - num_cached_blocks == step == 1:
            block = blocks[num_cached_blocks]
            if block.block_hash_num_tokens != num_full_blocks * block_size or self._mirror.store_next_on_gpu(
                request, kv_cache_group_id, block.block_hash, num_full_blocks
            ):
                return
        stored = [
            (block.block_hash, number * step)
            for number, block in enumerate(blocks[num_cached_blocks:num_full_blocks], num_cached_blocks + 1)
            if block.block_hash_num_tokens == number * block_size
        ]
        if stored:
            self._mirror.store_on_gpu(request, kv_cache_group_id, num_cached_blocks * step, stored)

    def _after_partial_block(
        self,
        key: bytes | None,
        request: Any,
        block: Any,
        num_tokens: int,
        kv_cache_group_id: int,
        *_: Any,
        **__: Any,
    ) -> None:
        if key:
            end = num_tokens // self._hash_size
            self._mirror.store_on_gpu(request, kv_cache_group_id, end, [(key, end)])
