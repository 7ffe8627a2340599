"""Gives the hashes by which events name the pages of a UnifiedRadixCache node, with either tree core."""

from collections.abc import Callable
from typing import Any

from kvbus_sglang import native_hash

Scope = tuple[str | None, str | None]  # a prompt's `extra_key` and `cache_salt`
NO_SCOPE: Scope = None, None
_MOST_REMEMBERED = 1 << 16


class NodeHashes:
    """Outside any scope, a node's own digests are those of its events. In a scope they are those of storage."""

    def __init__(self, cache: Any, last_stored_page: Callable[[], int]) -> None:
        self._core = cache.tree_core
        self._last_stored_page = last_stored_page
        self._in_python = cache._tree_core_backend == "python"
        # Working out a scoped hash takes time for every page of the node. But a node's id is never used again,
        # and a split leaves it with the tail, so the hash of its last page never changes.
        self._last_pages: dict[Any, int] = {}

    def scope_of(self, node: Any) -> Scope:
        """Return the scope of the prompts that pass through `node`."""
        key, salt = self._core.prefetch_anchor_info(node)
        return key, salt

    def pages(self, node: Any, scope: Scope) -> list[int]:
        """Return the hash of each of the node's pages."""
        if scope == NO_SCOPE:
            return native_hash.from_hex(self._core.get_hash_values(node))
        hashes = self._scoped(node, scope, slice(None))
        self._remember(node, hashes[-1])
        return hashes

    def last_page(self, node: Any, scope: Scope) -> list[int]:
        """Return a list that has only the hash of the node's last page."""
        if scope == NO_SCOPE:
            return native_hash.from_hex([self._core.get_last_hash_value(node)])
        if node not in self._last_pages:
            self._remember(node, self._scoped(node, scope, slice(-1, None))[0])
        return [self._last_pages[node]]

    def note_new_leaf(self, node: Any, scope: Scope) -> None:
        """An insert has just made `node`. Its store event has the hash that the Rust tree is slow to give."""
        if scope != NO_SCOPE and not self._in_python and node not in self._last_pages:
            self._remember(node, self._last_stored_page())

    def _remember(self, node: Any, last_page: int) -> None:
        if len(self._last_pages) >= _MOST_REMEMBERED:  # most of those nodes have been evicted by now
            self._last_pages.clear()
        self._last_pages[node] = last_page

    def _scoped(self, node: Any, scope: Scope, pages: slice) -> list[int]:
        core, recorder = self._core, self._core.kv_events
        if self._in_python:
            digests = map(bytes.fromhex, core.node_by_id(node).event_hash_value[pages])
            return native_hash.on_the_wire(digests, recorder.namespace_seed(*scope))
        hashes = self._from_rust(node, pages)
        if recorder.dynamo_format or not (space := recorder.namespace_seed(*scope)):
            return hashes
        return native_hash.on_the_wire([plain.to_bytes(8, "big", signed=True) for plain in hashes], space)

    def _from_rust(self, node: Any, pages: slice) -> list[int]:
        """The core's own method would build an event for each page. Rust namespaces the dynamo format alone."""
        return [store[1][0] for store in self._core._binding.storage_event_metadata(node)[1][pages]]
