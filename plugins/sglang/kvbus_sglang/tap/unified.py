"""The tap for UnifiedRadixCache.

Its tree may be in Rust, with no nodes to look at, but either core has its window component carry out
each change. An action that gives window KV names the node. One that frees it has only the slots.
"""

from typing import Any

from kvbus_sglang import native_hash
from kvbus_sglang.tap.base import Tap, UnsupportedError
from kvbus_sglang.tap.slots import SlotTracker

_NO_SCOPE = None, None


class UnifiedTap(Tap):
    _slots: Any = None
    _keyed = False  # the cache has had a prompt whose events hide its `extra_key`

    def attach(self) -> None:
        import torch
        from sglang.srt.layers.attention.dsv4.unified_kv_gate import is_unified_kv_triton

        cache = self.cache
        if len(cache.window_slots()) != 1:
            raise UnsupportedError("it does not cover a model with several window sizes")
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
                raise UnsupportedError(f"it does not cover {feature}")

        self.window, self.page = component.sliding_window_size, self._core.page_size
        self._changed, self._in_python = False, cache._tree_core_backend == "python"  # noqa: SLF001
        self._scope: tuple[str | None, str | None] = _NO_SCOPE  # the extra key and salt of the current insert
        self._slots = SlotTracker(self.page, torch)
        self.watch(cache, "insert", before=self._before_insert)
        self.watch(component, "apply_component_action", before=self._before_action)
        self.watch(self._core, "reset", before=self.forget)
        self.stop_if_called(cache, "defer_device_frees", "the deferred frees of PD disaggregation")

    def forget(self) -> None:
        super().forget()
        self._keyed = False
        if self._slots:
            self._slots.clear()

    def _before_insert(self, params: Any) -> None:
        key, recorder = params.key.extra_key, self._core.kv_events
        self._scope = key, params.key.cache_salt
        if key is not None and not self._keyed and not recorder.dynamo_format:
            self._keyed = recorder.namespace_seed(*self._scope) is None

    def _before_action(self, action: Any) -> None:
        kind, self._changed = type(action).__name__, True
        if kind == "FreeComponentDeviceSlot":
            for slots in action.indices:
                self._slots.freed(slots)
        elif kind == "SWARebuild":
            self._filled(action.node_id, action.source_value)
        elif kind == "RecoverSWAWithLockedFull":
            self._filled(action.node_id, action.kept_full)

    def _filled(self, node: Any, slots: Any) -> None:
        if self._scope == _NO_SCOPE:
            hashes = native_hash.from_hex(self._core.get_hash_values(node))
        else:
            hashes = self._scoped_hashes(node)
        self.live += hashes
        self._slots.filled(slots, hashes)

    def _scoped_hashes(self, node: Any) -> list[int]:
        """In a scope, a node's plain digests are those of storage, and not those of its events."""
        core, recorder = self._core, self._core.kv_events
        if self._in_python:
            digests = map(bytes.fromhex, core.node_by_id(node).event_hash_value)
            return native_hash.on_the_wire(digests, recorder.namespace_seed(*self._scope))
        # The core's own method would build an event for each page. Rust namespaces the dynamo format alone.
        hashes = [store[1][0] for store in core._binding.storage_event_metadata(node)[1]]  # noqa: SLF001
        if recorder.dynamo_format or not (space := recorder.namespace_seed(*self._scope)):
            return hashes
        return native_hash.on_the_wire([plain.to_bytes(8, "big", signed=True) for plain in hashes], space)

    def events(self, engine_events: list[Any], report: dict[str, Any]) -> list[Any]:
        if self._keyed:
            report["keyed"] = True
        return engine_events

    def collect_changes(self) -> None:
        # Both are attached after the cache is made, and bring window KV back with no insert.
        if self.cache.cache_controller is not None or self.cache.linker is not None:
            raise UnsupportedError("it does not cover HiCache or an external cache")
        if self._changed:
            core, slot, self._changed = self._core, self._slot, False
            held = core.component_evictable_size(slot) + core.component_protected_size(slot)
            if self._slots.tokens != held:
                raise UnsupportedError("its count of window KV is not the engine's")
        self.dead += self._slots.take_freed()
