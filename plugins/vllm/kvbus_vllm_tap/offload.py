"""Watches the KV connectors that keep blocks in CPU memory or on a local disk, and describes the others."""

from collections.abc import Iterable, Iterator
from typing import Any

from kvbus_vllm_tap.messages import Connector, TierName
from kvbus_vllm_tap.mirror import Mirror
from kvbus_vllm_tap.pools import PoolEvictions
from kvbus_vllm_tap.prompts import Segment
from kvbus_vllm_tap.watching import Watcher

OFFLOADING = "OffloadingConnector"
_SIMPLE = "SimpleCPUOffloadConnector"
# These load only what a request's hand-off names, which is no part of a prefix hit.
_HAND_OFFS = frozenset(
    {
        "NixlConnector",
        "NixlPullConnector",
        "NixlPushConnector",
        "MooncakeConnector",
        "MooncakePullConnector",
        "MoRIIOConnector",
    }
)
_MOST_IN_FLIGHT = 1 << 17  # a store that fails is never announced, so its chunk has to be forgotten some time


def loading_connectors(connector: Any) -> Iterator[Any]:
    """The scheduler's connectors that can add to a hit."""
    name = type(connector).__name__
    if name == "MultiConnector":
        for each in connector._connectors:
            yield from loading_connectors(each)
    elif name == OFFLOADING:
        mode = getattr(connector.connector_scheduler, "access_mode", None)
        if mode is None or mode.can_read:
            yield connector
    elif connector is not None and name not in _HAND_OFFS:
        yield connector


def describe(connector: Any, *, may_follow: bool) -> Connector:
    name = type(connector).__name__
    if may_follow and name == _SIMPLE:
        return Connector(name, is_followed=connector.scheduler_manager is not None)
    if not may_follow or name != OFFLOADING:
        return Connector(name)
    manager = connector.connector_scheduler.manager
    if type(manager).__name__ not in ("CPUOffloadingManager", "TieringOffloadingManager"):
        return Connector(name)
    modes = [getattr(tier, "access_mode", None) for tier in getattr(manager, "secondary_tiers", ())]
    config = connector.connector_scheduler.config
    return Connector(
        name,
        is_followed=True,
        blocks_per_chunk=config.blocks_per_chunk,
        windows={
            group.group_idx: group.sliding_window_size_in_chunks * config.blocks_per_chunk
            for group in config.kv_group_configs
            if group.sliding_window_size_in_chunks
        },
        has_other_tiers=any(mode is None or mode.can_read for mode in modes),
    )


def follow(connector: Any, mirror: Mirror, watcher: Watcher) -> PoolEvictions | None:
    """Watch a connector that `describe` calls followed. If it has a pool of blocks, return what watches that."""
    if type(connector).__name__ == _SIMPLE:
        return _SimplePool(connector.scheduler_manager, mirror, watcher)
    _OffloadingTier(connector.connector_scheduler, mirror, watcher)
    return None


class _SimplePool(PoolEvictions):
    """SimpleCPUOffloadConnector copies blocks that the GPU has cached into a second pool."""

    def __init__(self, manager: Any, mirror: Mirror, watcher: Watcher) -> None:
        tier: TierName = "cpu" if manager.kv_event_medium == "CPU" else "disk"
        super().__init__(manager.cpu_block_pool, tier, mirror, watcher)
        watcher.after(manager.cpu_block_pool, "_insert_block_hash", self._after_insert)

    def _after_insert(self, _result: None, key: bytes, *_: Any, **__: Any) -> None:
        self._mirror.store_off_gpu(self._tier, [(key, self._mirror.gpu.get(key))])


class _OffloadingTier:
    """OffloadingConnector's CPU tier. A chunk's request is known when its copy starts, and its event comes later."""

    def __init__(self, scheduler: Any, mirror: Mirror, watcher: Watcher) -> None:
        self._mirror = mirror
        self._in_flight: dict[bytes, Segment] = {}
        tracker = scheduler._events_tracker
        take_events = tracker.take_events

        def watch_events(events: Iterable[Any]) -> Any:
            events = list(events)
            if events:
                watcher.run(self._on_events, events)
            return take_events(events)

        tracker.take_events = watch_events
        watcher.after(tracker, "record_store", self._after_record_store)
        watcher.after(scheduler, "reset_cache", self._after_reset)

    def _after_record_store(
        self, _result: None, req: Any, group_config: Any, chunk_idx: int, offload_key: bytes
    ) -> None:
        end = (chunk_idx + 1) * group_config.hashes_per_chunk
        self._in_flight[offload_key] = self._mirror.segment_for(req, end)
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self._in_flight = dict(list(self._in_flight.items())[_MOST_IN_FLIGHT // 2 :])

    def _on_events(self, events: list[Any]) -> None:
        for event in events:
            if event.medium.value != "CPU" or event.ownership or getattr(event, "metadata_only", False):
                continue
            if event.removed:
                self._mirror.evict("cpu", event.keys)
            else:
                self._mirror.store_off_gpu(
                    "cpu", [(key, self._in_flight.pop(key, None)) for key in event.keys]
                )

    def _after_reset(self, _result: None) -> None:
        self._in_flight.clear()
        self._mirror.clear("cpu")
