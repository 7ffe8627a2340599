"""The tap for UnifiedRadixCache.

Its tree may be in Rust, with no nodes to look at, but either core has its window component carry out
each change. An action that gives window KV names the node. One that frees it has only the slots.
"""

from typing import Any

from kvbus_sglang import native_hash
from kvbus_sglang.tap.base import Tap, Uncovered
from kvbus_sglang.tap.pages import from_hex
from kvbus_sglang.tap.slots import Slots


class UnifiedTap(Tap):
    _slots: Any = None

    def attach(self) -> None:
        import torch
        from sglang.srt.layers.attention.dsv4.unified_kv_gate import is_unified_kv_triton

        cache = self.cache
        if len(cache.window_slots()) != 1:
            raise Uncovered("it does not cover a model with several window sizes")
        self._core, self._slot = cache.tree_core, cache.window_slots()[0]
        component = cache.components[self._slot]
        recomputes = cache.decoder_swa_bounded_replay or is_unified_kv_triton()
        for feature, used in {
            "recurrent state, or other caches beside the window": len(cache.components) != 2,
            "the unified memory pool": cache.token_to_kv_pool_allocator.hands_out_virtual_ids,
            "KV that is sharded by page": cache.kv_shard_size > 1,
            "a window that each request keeps for itself": recomputes or not component.gates_prefix_match,
        }.items():
            if used:
                raise Uncovered(f"it does not cover {feature}")

        self.window, self.page = component.sliding_window_size, self._core.page_size
        self._scoped, self._changed, self._in_python = False, False, cache._tree_core_backend == "python"
        self._slots = Slots(self.page, torch)
        self.watch(cache, "insert", before=self._inserting)
        self.watch(component, "apply_component_action", before=self._acting)
        self.watch(self._core, "reset", before=self.forget)
        self.refuse(cache, "defer_device_frees", "the deferred frees of PD disaggregation")

    def forget(self) -> None:
        super().forget()
        if self._slots:
            self._slots.clear()

    def _inserting(self, params: Any) -> None:
        self._scoped = params.key.extra_key is not None or params.key.cache_salt is not None

    def _acting(self, action: Any) -> None:
        kind, self._changed = type(action).__name__, True
        if kind == "FreeComponentDeviceSlot":
            for slots in action.indices:
                self._slots.freed(slots)
        elif kind == "SWARebuild":
            self._filled(action.node_id, action.source_value)
        elif kind == "RecoverSWAWithLockedFull":
            self._filled(action.node_id, action.kept_full)

    def _filled(self, node: Any, slots: Any) -> None:
        hashes = self._scoped_hashes(node) if self._scoped else from_hex(self._core.get_hash_values(node))
        self.live += hashes
        self._slots.filled(slots, hashes)

    def _scoped_hashes(self, node_id: Any) -> list[int]:
        """In a scope, a node's plain digests are those of storage, and not those of its events."""
        if not self._in_python:
            return [store.block_hashes[0] for store in self._core.storage_event_metadata(node_id).values()]
        node = self._core.node_by_id(node_id)
        space = self._core.kv_events.namespace_seed(node.key.extra_key, node.key.cache_salt)
        return native_hash.on_the_wire(map(bytes.fromhex, node.event_hash_value), space)

    def settle(self) -> None:
        # Both are attached after the cache is made, and bring window KV back with no insert.
        if self.cache.cache_controller is not None or self.cache.linker is not None:
            raise Uncovered("it does not cover HiCache or an external cache")
        if self._changed:
            core, slot, self._changed = self._core, self._slot, False
            if self._slots.tokens != core.component_evictable_size(slot) + core.component_protected_size(
                slot
            ):
                raise Uncovered("its count of window KV is not the engine's")
        self.dead += self._slots.take_freed()
