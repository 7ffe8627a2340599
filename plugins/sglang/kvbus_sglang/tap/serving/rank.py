"""The tap on one scheduler's cache, which is one data-parallel rank."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from kvbus_sglang.tap.base import UnsupportedError
from kvbus_sglang.tap.common.errors import log, report_off
from kvbus_sglang.tap.common.server import TapServer, describe_off
from kvbus_sglang.tap.node_hashes import NodeHashes
from kvbus_sglang.tap.serving.journal import Journal
from kvbus_sglang.tap.serving.messages import Change, Evicted, Held, Rules, TapBatch
from kvbus_sglang.tap.serving.page_hashes import KeyedNodeHashes, key_of, packed
from kvbus_sglang.tap.serving.tree_events import PythonTreeEvents, RustTreeEvents, TreeEvents
from kvbus_sglang.tap.unified import UnifiedTap, has_storage


class _Pools(UnifiedTap):
    """Follows window KV and recurrent state under the tap's own hashes. It adds nothing to SGLang's events."""

    def __init__(self, cache: Any, tree: TreeEvents, kinds: set[str]) -> None:
        super().__init__(cache)
        self._tree = tree
        try:
            self.attach()
            if not self._watchers or kinds - self.kinds:
                raise UnsupportedError("it does not cover window KV or state that is kept outside the tree")
        except Exception as error:
            self.stop(error)

    @property
    def kinds(self) -> set[str]:
        return set() if self.off else {watcher.kind for watcher in self._watchers}

    def take(self) -> list[Change]:
        try:
            return [] if self.off else list(self._changes())
        except Exception as error:
            self.stop(error)
            return []

    def _changes(self) -> Iterator[Change]:
        self.check_tiers()
        for watcher in self._watchers:
            live, dead, host_live, host_dead = watcher.take_changes()
            # Gains go first, so that no count falls below 0 on the way.
            if live:
                yield Held(packed(live), watcher.kind, "gpu")
            if host_live:
                yield Held(packed(host_live), watcher.kind, "cpu")
            if dead:
                yield Evicted(packed(dead), watcher.kind, "gpu")
            if host_dead:
                yield Evicted(packed(host_dead), watcher.kind, "cpu")

    def _node_hashes(self) -> NodeHashes:
        return KeyedNodeHashes(self.cache, self._tree.last_stored_page)


class RankTap:
    """Keeps a journal of a UnifiedRadixCache, and publishes its changes. Nothing here raises into the engine.

    Args:
        cache: The cache, which is empty and has its events on.
        rank: The data-parallel rank.
        is_shared: Whether the operator has turned the events on too, so that SGLang publishes them.
        pools: Which of "window" and "state" the model has.

    Attributes:
        off: Why the tap has stopped, or None.
    """

    def __init__(self, cache: Any, rank: int, *, is_shared: bool, pools: set[str]) -> None:
        self.is_shared = is_shared
        self._cache = cache
        self._rank = rank
        self.off: str | None = None
        self._lock = threading.RLock()  # the server's thread takes it only to note where a snapshot ends
        self._journal = Journal(on_error=self.switch_off)
        self._server: TapServer | None = None
        self._pools: _Pools | None = None
        self._former_adapters: set[int] = set()
        self._guard(self._attach, pools)

    def describe(self) -> dict[str, Any]:
        """This rank's entry in the listing of taps."""
        return self._server.describe() if self._server else describe_off(self._rank, self.off or "")

    def publish(self) -> None:
        """Send what has changed. Call this between the cache's operations."""
        self._guard(self._publish)
        if self.off and not self.is_shared:
            self._cache.take_events()  # nothing else would empty the tree's queue

    def set_adapters(self, ids: Mapping[str, str]) -> None:
        """Take the id of each adapter that is now loaded, by its name."""
        self._guard(self._set_adapters, {name: key_of(adapter_id) for name, adapter_id in ids.items()})

    def switch_off(self, error: Exception) -> None:
        with self._lock:
            self.off = self.off or report_off(error)
            self._journal.clear()
            if self._pools:
                self._pools.off = self.off
                self._pools.forget()
            if self._server:
                self._server.stop(self.off)

    def _guard(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._lock:
            if not self.off:
                try:
                    function(*args, **kwargs)
                except Exception as error:
                    self.switch_off(error)

    def _attach(self, pools: set[str]) -> None:
        cache = self._cache
        kind = PythonTreeEvents if cache._tree_core_backend == "python" else RustTreeEvents
        self._tree = kind(cache, is_shared=self.is_shared, guard=self._guard)
        if pools or len(cache.components) > 1:
            self._pools = _Pools(cache, self._tree, pools)
        self._rules = Rules(
            page=self._tree.page,
            lookahead=self._tree.lookahead,
            window=self._pools.window if self._pools else 0,
            state=bool(self._pools and "state" in self._pools.kinds),
            # SGLang loads any amount if window KV or state comes with it.
            least_host_load=0 if self._pools or cache.cache_controller is None else cache.load_back_threshold,
        )
        self._server = TapServer(self._rank, on_request=lambda: self._guard(self._serve_snapshots))
        self._publish()
        listed = self._server.describe()
        where = "encrypted, on every interface" if listed["encrypted"] else "on loopback"
        log.info("The kvbus tap is on. It listens on port %d, %s", listed["port"], where)

    def _publish(self) -> None:
        changes = self._tree.take()
        rules = self._rules
        if self._pools:
            changes += self._pools.take()
            if self._pools.off and not rules.pools_off:
                rules = replace(rules, window=0, state=False, pools_off=self._pools.off)
                self._change_rules(rules, needs_snapshot=True)
        if has_storage(self._cache) != rules.has_storage:  # a backend can be attached at any time
            self._change_rules(replace(rules, has_storage=not rules.has_storage), needs_snapshot=False)
        if changes and not self.off:
            self._journal.append(changes, self._rules)
            self._send(TapBatch(changes, timestamp=time.time()))

    def _set_adapters(self, adapters: dict[str, int]) -> None:
        loaded = set(adapters.values())
        unloaded = set(self._rules.adapters.values()) - loaded
        # A snapshot leaves out the pages of an id that has gone, and brings back those of one that has returned.
        needs_snapshot = bool(unloaded or loaded & self._former_adapters)
        self._former_adapters = (self._former_adapters | unloaded) - loaded
        self._change_rules(replace(self._rules, adapters=adapters), needs_snapshot=needs_snapshot)

    def _change_rules(self, rules: Rules, *, needs_snapshot: bool) -> None:
        self._rules = rules
        if needs_snapshot and self._server:
            self._server.drop_readers()
        else:
            self._send(TapBatch([], rules, time.time()))

    def _send(self, batch: TapBatch) -> None:
        if self._server and self._server.has_readers:
            self._server.publish(msgspec.msgpack.encode(batch))

    def _serve_snapshots(self) -> None:
        if self._server:
            self._server.serve_snapshots(self._take_snapshot)

    def _take_snapshot(self) -> Iterator[bytes]:
        batches = chain([TapBatch([], self._rules)], map(TapBatch, self._journal.snapshot()))
        return map(msgspec.msgpack.encode, batches)
