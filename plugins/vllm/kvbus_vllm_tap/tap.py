"""The tap on one scheduler, which is one data-parallel rank."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from kvbus_vllm_tap import offload
from kvbus_vllm_tap.common.errors import log, report_off
from kvbus_vllm_tap.common.server import TapServer, describe_off
from kvbus_vllm_tap.messages import TapBatch
from kvbus_vllm_tap.mirror import Mirror
from kvbus_vllm_tap.pools import GpuPool, PoolEvictions
from kvbus_vllm_tap.rules import check_release, hashes_adapter_paths, rules_of
from kvbus_vllm_tap.watching import Watcher

# The scheduler's methods in which the cache changes. The last three also run while the engine is idle.
_STEPS = ("schedule", "update_from_output", "finish_requests", "reset_prefix_cache", "reset_connector_cache")


class Tap:
    """Keeps a mirror of the scheduler's cache, and publishes its changes. Nothing here raises into the engine.

    Attributes:
        follows_connectors: Whether it reports the blocks of every connector that can add to a hit.
    """

    def __init__(self, scheduler: Any, version: str) -> None:
        self.follows_connectors = True
        self._rank = 0
        self._off: str | None = None
        self._server: TapServer | None = None
        self._mirror: Mirror | None = None
        self._pools: list[PoolEvictions] = []
        self._watcher = Watcher(self._switch_off)
        self._watcher.run(self._attach, scheduler, version)

    def describe(self) -> dict[str, Any]:
        """This rank's entry in the listing of taps."""
        return self._server.describe() if self._server else describe_off(self._rank, self._off or "")

    def adapter_loaded(self, adapter: Any) -> None:
        self._watcher.run(self._load_adapter, adapter)

    def _attach(self, scheduler: Any, version: str) -> None:
        self._rank = scheduler.parallel_config.data_parallel_index
        check_release(version)
        watcher = self._watcher
        connectors = list(offload.loading_connectors(scheduler.connector))
        # The first connector that has a hit is used, so with several, one's blocks say little about the result.
        described = tuple(offload.describe(each, may_follow=len(connectors) == 1) for each in connectors)
        self.follows_connectors = all(each.is_followed for each in described)
        mirror = self._mirror = Mirror(rules_of(scheduler, described))
        self._follows_adapter_paths = hashes_adapter_paths()
        self._pools.append(GpuPool(scheduler.kv_cache_manager.block_pool, mirror, watcher))
        if (
            described
            and described[0].is_followed
            and (pool := offload.follow(connectors[0], mirror, watcher))
        ):
            self._pools.append(pool)
        for pool in self._pools:
            pool.start()
        for method in _STEPS:
            watcher.after(scheduler, method, self._after_step)
        self._server = TapServer(self._rank, on_request=lambda: watcher.run(self._serve_snapshots))
        watcher.after(scheduler, "shutdown", self._after_shutdown)
        listing = self._server.describe()
        where = "encrypted, on every interface" if listing["encrypted"] else "on loopback"
        log.info("The kvbus tap is on. It listens on port %d, %s", listing["port"], where)

    def _after_step(self, *_: Any, **__: Any) -> None:
        for pool in self._pools:
            pool.collect()
        self._publish()

    def _publish(self) -> None:
        mirror, server = self._mirror, self._server
        if mirror and server:
            if mirror.events:
                server.publish(msgspec.msgpack.encode(TapBatch(mirror.events, time.time())))
                mirror.events = []
            mirror.is_read = server.has_readers

    def _serve_snapshots(self) -> None:
        """This runs on the server's thread, between two hooks. Evictions that have not been collected come later."""
        self._publish()
        if self._server:
            self._server.serve_snapshots(self._take_snapshot)

    def _take_snapshot(self) -> Iterator[bytes | None]:
        assert self._mirror
        parts = self._mirror.snapshot(time.time())
        return (msgspec.msgpack.encode(TapBatch(events)) if events else None for events in parts)

    def _load_adapter(self, adapter: Any) -> None:
        mirror, server = self._mirror, self._server
        if not (mirror and server and self._follows_adapter_paths):
            return
        # A new snapshot leaves out the old path's blocks, and has any that this path left behind earlier.
        if mirror.load_adapter(adapter.lora_name, adapter.lora_path):
            server.drop_readers()

    def _after_shutdown(self, *_: Any, **__: Any) -> None:
        if self._server:
            self._server.stop("the engine has shut down")

    def _switch_off(self, error: Exception) -> None:
        self._off = report_off(error)
        for pool in self._pools:
            pool.stop()
        if self._mirror:
            self._mirror.forget()
        if self._server:
            self._server.stop(self._off)
