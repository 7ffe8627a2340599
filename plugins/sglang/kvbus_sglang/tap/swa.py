"""The taps for SWARadixCache.

A node has window KV exactly while it is in the cache's `swa_lru_list`, so that list is what they watch.
Each node is given `kvbus_hashes`, one for each of its pages.
"""

from itertools import chain
from typing import Any

from kvbus_sglang import native_hash
from kvbus_sglang.tap import adapters
from kvbus_sglang.tap.base import Tap


class SwaTap(Tap):
    def attach(self) -> None:
        cache = self.cache
        self.window, self.page = cache.sliding_window_size, cache.page_size
        self._reshaping = (
            False  # a node is being made or split, so changes to the list are not gains or losses
        )
        self.watch(cache, "_add_new_node", before=self._reshape, after=self._added)
        self.watch(cache, "_split_node", before=self._reshape, after=self._split)
        self.watch(cache, "reset", after=self._emptied)
        if hasattr(cache, "_compact_single_child_chain"):
            self.stop_if_called(cache, "_compact_single_child_chain", "SGLANG_OPT_SWA_RADIX_CACHE_COMPACT")
        self._emptied(None)

    def _emptied(self, _result: None) -> None:
        self.forget()
        self.watch(self.cache.swa_lru_list, "insert_mru", before=self._gained)  # each reset makes a new list
        self.watch(self.cache.swa_lru_list, "remove_node", before=self._lost)

    def _reshape(self, *_: Any, **__: Any) -> None:
        self._reshaping = True

    def _added(self, node: Any, *_: Any, **__: Any) -> None:
        self._reshaping = False
        node.kvbus_hashes = self._page_hashes(node)
        if not node.swa_tombstone:
            self.live += node.kvbus_hashes

    def _page_hashes(self, node: Any) -> Any:
        return native_hash.from_hex(node.hash_value)

    def _split(self, head: Any, key: Any, child: Any, split_len: int) -> None:
        self._reshaping = False
        hashes, pages = child.kvbus_hashes, split_len // self.page
        head.kvbus_hashes, child.kvbus_hashes = hashes[:pages], hashes[pages:]

    def _gained(self, node: Any) -> None:
        if not self._reshaping:
            self.live += node.kvbus_hashes

    def _lost(self, node: Any) -> None:
        if not self._reshaping:
            self.dead += node.kvbus_hashes


class EventWritingSwaTap(SwaTap):
    """Before 0.5.12 this cache publishes nothing, so the tap writes the stock events too.

    Unlike the engine's own of that time, they keep scopes apart: hashes are namespaced as in the later
    dynamo format, and the report says whose each scoped prompt is.
    """

    def __init__(self, cache: Any) -> None:
        from sglang.srt.disaggregation import kv_events

        super().__init__(cache)
        self._types = kv_events
        self.forget()

    def attach(self) -> None:
        super().attach()
        self.watch(self.cache, "_delete_leaf", before=self._removed)
        self.watch(self.cache, "_delete_tombstone_leaf", before=self._removed)

    def forget(self) -> None:
        """Publish a clear. That is needed when the tap stops too, or nothing would ever remove its blocks."""
        super().forget()
        self._events: list[Any] = [self._types.AllBlocksCleared()]
        self._scopes: list[tuple[int, str | None, str | None]] = []

    def events(self, engine_events: list[Any], report: dict[str, Any]) -> list[Any]:
        events, self._events = self._events, []
        report["scopes"], self._scopes = self._scopes, []
        return events

    def _page_hashes(self, node: Any) -> list[int]:
        positions, key, parent = node.key.token_ids, node.key.extra_key, node.parent
        first, paired = parent is self.cache.root_node, self.cache.is_eagle
        if getattr(node.key, "is_bigram", False) and not isinstance(positions[0], tuple):
            positions = list(node.key)  # a view of flat tokens, which gives pairs
        flat = list(chain.from_iterable(positions)) if paired else positions
        prior = b"" if first else parent.kvbus_digests[-1]
        node.kvbus_digests = list(native_hash.digests(flat, self.page * (1 + paired), prior))
        if key is not None:
            key = key.encode(errors="backslashreplace").decode()  # a request may hold half a surrogate pair
        hashes = native_hash.on_the_wire(node.kvbus_digests, native_hash.namespace(key, None))
        if first and key is not None and (scope := adapters.scope_of(key)):
            self._scopes.append((hashes[0], *scope))
        after = None if first else parent.kvbus_hashes[-1]
        self._events.append(self._types.BlockStored(hashes, after, positions, self.page, None, "GPU"))
        return hashes

    def _split(self, head: Any, key: Any, child: Any, split_len: int) -> None:
        super()._split(head, key, child, split_len)
        digests, pages = child.kvbus_digests, split_len // self.page
        head.kvbus_digests, child.kvbus_digests = digests[:pages], digests[pages:]

    def _removed(self, node: Any) -> None:
        self._events.append(self._types.BlockRemoved(node.kvbus_hashes, "GPU"))
