"""The tap for UnifiedRadixCache.

Its tree may be in Rust, with no nodes to look at. But with either tree core, the cache and its components
carry out each change in Python, so the tap wraps those methods and passes the changes to `pools`' watchers.
"""

from collections.abc import Sequence
from typing import Any

from kvbus_sglang.tap.base import Tap, UnsupportedError
from kvbus_sglang.tap.early_events import EarlyEvents
from kvbus_sglang.tap.node_hashes import NodeHashes
from kvbus_sglang.tap.pools import PoolWatcher, StateWatcher, WindowWatcher


class UnifiedTap(Tap):
    """Reports the window KV and the recurrent state of a UnifiedRadixCache, on the device and on the host."""

    _watchers: Sequence[PoolWatcher] = ()
    _keyed = False  # whether the cache has had a prompt whose events hide its `extra_key`

    def attach(self) -> None:
        cache, self._core = self.cache, self.cache.tree_core
        self._watchers = self._make_watchers()
        self.window, self.page = cache.sliding_window_size or 0, self._core.page_size
        after_insert = next((w.after_insert for w in self._watchers if isinstance(w, StateWatcher)), None)
        self.watch(cache, "insert", before=self._before_insert, after=after_insert)
        for watcher in self._watchers:
            self.watch(watcher.component, "apply_component_action", before=watcher.before_action)
            self.watch(watcher.component, "free_host_values", before=watcher.before_host_free)
        self.watch(self._core, "commit_backup", after=self._after_backup)
        self.watch(self._core, "commit_load_back", after=self._after_load)
        self.watch(self._core, "reset", before=self.forget)
        self.stop_if_called(cache, "defer_device_frees", "the deferred frees of PD disaggregation")

    def _make_watchers(self) -> list[PoolWatcher]:
        import torch
        from sglang.srt.layers.attention.dsv4.unified_kv_gate import is_unified_kv_triton

        cache = self.cache
        by_class: dict[str, list[Any]] = {"FullComponent": [], "SWAComponent": [], "MambaComponent": []}
        for component in cache.components.values():
            by_class.setdefault(type(component).__name__, []).append(component)
        windows, states = by_class["SWAComponent"], by_class["MambaComponent"]
        recomputes = cache.decoder_swa_bounded_replay or is_unified_kv_triton()
        _refuse(
            {
                "a model with several window sizes": len(windows) > 1,
                "caches other than window KV and recurrent state": len(by_class) > 3 or len(states) > 1,
                "the unified memory pool": cache.token_to_kv_pool_allocator.hands_out_virtual_ids,
                "KV that is sharded by page": cache.kv_shard_size > 1,
                "a window that each request keeps for itself": any(
                    recomputes or not window.gates_prefix_match for window in windows
                ),
                "checkpoints that are kept only on the host": any(s.host_only_checkpoint for s in states),
            }
        )
        hashes = self._node_hashes()
        return [
            *(WindowWatcher(self._core, component, hashes, torch) for component in windows),
            *(StateWatcher(self._core, component, hashes, torch) for component in states),
        ]

    def _node_hashes(self) -> NodeHashes:
        events = EarlyEvents(self._take_engine_events)
        self._take_engine_events = events.take_all
        return NodeHashes(self.cache, events.last_stored_page)

    def describe(self) -> str:
        return " and ".join(watcher.contents for watcher in self._watchers)

    def forget(self) -> None:
        super().forget()
        self._keyed = False
        for watcher in self._watchers:
            watcher.clear()

    def _before_insert(self, params: Any) -> None:
        key, recorder = params.key.extra_key, self._core.kv_events
        scope = key, params.key.cache_salt
        for watcher in self._watchers:
            watcher.scope = scope
        if key is not None and not self._keyed and not recorder.dynamo_format:
            self._keyed = recorder.namespace_seed(*scope) is None

    def _after_backup(self, _result: None, node: Any, _slots: Any, transfers: Any) -> None:
        for watcher in self._watchers:
            watcher.after_backup(node, transfers)

    def _after_load(self, _result: Any, node: Any, _slots: Any, _full_transfer: Any, transfers: Any) -> None:
        for watcher in self._watchers:
            watcher.after_load(node, transfers)

    def check_tiers(self) -> None:
        """These are attached after the cache is made, and give nodes data in ways that the tap does not watch."""
        if has_storage(self.cache):
            raise UnsupportedError("it does not cover a storage backend or an external cache")
        if self.cache.buffer_pipeline is not None:
            raise UnsupportedError("it does not cover host memory that is only a buffer")

    def take_report(self) -> tuple[dict[str, Any], bool]:
        self.check_tiers()
        tiered = self.cache.cache_controller is not None
        report: dict[str, Any]
        if self.window and not tiered and len(self._watchers) == 1:
            self.live, self.dead, _, _ = self._watchers[0].take_changes()
            report, changed = super().take_report()
        else:
            pools, changed = [], False
            for watcher in self._watchers:
                live, dead, host_live, host_dead = changes = watcher.take_changes()
                changed = changed or any(changes)
                pool = {"kind": watcher.kind, "live": live, "dead": dead}
                pools.append(pool | {"host_live": host_live, "host_dead": host_dead} if tiered else pool)
            report = {"window": self.window, "page": self.page, "pools": pools}
        if self._keyed:
            report["keyed"] = True
        return report, changed


def has_storage(cache: Any) -> bool:
    """Whether the cache also loads prefixes from a storage backend or an external cache."""
    return cache.linker is not None or (cache.cache_controller is not None and bool(cache.enable_storage))


def _refuse(features: dict[str, object]) -> None:
    for feature, used in features.items():
        if used:
            raise UnsupportedError(f"it does not cover {feature}")
