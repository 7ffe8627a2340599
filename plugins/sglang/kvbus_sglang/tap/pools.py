"""Watchers for the pools that UnifiedRadixCache keeps beside full-attention KV: window KV and recurrent state.

SGLang's events describe full-attention KV only. Each watcher follows one of the other pools, on the device and
on the host. Whatever gives a pool's data to a tree node names that node, so its pages are known at once.
Whatever frees the data gives only slots, so a watcher remembers which page is in each slot.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from kvbus_sglang.tap.base import UnsupportedError
from kvbus_sglang.tap.node_hashes import NO_SCOPE, NodeHashes, Scope
from kvbus_sglang.tap.slots import HostSlotTracker, SlotTracker


class PoolWatcher(ABC):
    """Follows one pool. The tap calls its `before_` and `after_` methods around the engine's own.

    Attributes:
        scope: The scope of the insert that is under way, which the tap sets.
        changed: Whether anything has happened since the last call of `take_changes`.
    """

    kind: ClassVar[Literal["window", "state"]]  # as the report names it
    contents: ClassVar[str]  # as a message names it

    def __init__(
        self, core: Any, component: Any, hashes: NodeHashes, slots_per_page: int, torch: Any
    ) -> None:
        self.component, self.scope, self.changed = component, NO_SCOPE, False
        self._core, self._type, self._hashes = core, component.component_type, hashes
        self._device, self._host = SlotTracker(slots_per_page, torch), HostSlotTracker(slots_per_page)
        self._device_gains: list[int] = []
        self._host_capacity: int | None = None

    @property
    @abstractmethod
    def host_pool(self) -> Any:
        """The engine's host pool for this data, or None if it has none."""

    @abstractmethod
    def _pages_of(self, node: Any, scope: Scope) -> list[int]:
        """The hashes of the pages to which this node's data belongs."""

    @abstractmethod
    def _slots_of(self, node: Any) -> Any:
        """The slots that the engine will give when it frees this node's data on the device."""

    def clear(self) -> None:
        self._device.clear()
        self._host.clear()
        self._device_gains = []

    def before_action(self, action: Any) -> None:
        """The component is about to carry out an action of the tree core."""
        self.changed = True
        kind = type(action).__name__
        if kind == "FreeComponentDeviceSlot":
            for slots in action.indices:
                self._device.freed(slots)
        elif kind == "FreeComponentHostSlot":
            self.before_host_free(action.host_indices)

    def before_host_free(self, tensors: list[Any]) -> None:
        self.changed = True
        for slots in tensors:
            self._host.freed(slots)

    def after_backup(self, node: Any, transfers: dict[Any, list[Any]]) -> None:
        """HiCache has given `node` a host copy. A window's transfer can cover the node's ancestors too."""
        for transfer in transfers.get(self._type, ()):
            scope, self.changed = self._hashes.scope_of(node), True
            pages = [
                page for each in transfer.nodes_to_load or [node] for page in self._pages_of(each, scope)
            ]
            self._host.filled(transfer.host_indices, pages)

    def after_load(self, node: Any, transfers: dict[Any, list[Any]]) -> None:
        """HiCache has loaded data back. A transfer that names no node fills a request's own slot."""
        for transfer in transfers.get(self._type, ()):
            for each in transfer.nodes_to_load or ():
                self._gained(self._slots_of(each), self._pages_of(each, self._hashes.scope_of(node)))

    def _gained(self, slots: Any, pages: list[int]) -> None:
        self.changed = True
        self._device_gains += pages
        self._device.filled(slots, pages)

    def take_changes(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """Return the pages that gained and lost this data on the device, and then the same for the host.

        Raises:
            UnsupportedError: The engine has changed the pool in a way that this watcher did not see.
        """
        if self.changed:
            self.changed = False
            self._check_counts()
        gains, self._device_gains = self._device_gains, []
        return gains, self._device.take_freed(), *self._host.take_changes()

    def _check_counts(self) -> None:
        core = self._core
        held = core.component_evictable_size(self._type) + core.component_protected_size(self._type)
        if self._device.count != held:
            raise UnsupportedError(f"its count of {self.contents} is not the engine's")
        if (pool := self.host_pool) is None:
            return
        # The pools differ in how they give their size, but free and used slots must always have one sum.
        capacity = pool.available_size() + self._host.count
        if self._host_capacity not in (None, capacity):
            raise UnsupportedError(f"its count of {self.contents} on the host is not the engine's")
        self._host_capacity = capacity


class WindowWatcher(PoolWatcher):
    """Follows sliding-window KV, which a node has for all of its pages or for none."""

    kind = "window"
    contents = "window KV"

    def __init__(self, core: Any, component: Any, hashes: NodeHashes, torch: Any) -> None:
        from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE

        super().__init__(core, component, hashes, core.page_size, torch)
        self._full_attention = BASE_COMPONENT_TYPE

    @property
    def host_pool(self) -> Any:
        return self.component._swa_kv_pool_host

    def _pages_of(self, node: Any, scope: Scope) -> list[int]:
        return self._hashes.pages(node, scope)

    def _slots_of(self, node: Any) -> Any:
        # The engine frees window KV by the slots of the full-attention KV at the same positions.
        return self._core.get_component_device_value(node, self._full_attention)

    def before_action(self, action: Any) -> None:
        kind = type(action).__name__
        if kind == "SWARebuild":
            self._gained(action.source_value, self._hashes.pages(action.node_id, self.scope))
        elif kind == "RecoverSWAWithLockedFull":
            self._gained(action.kept_full, self._hashes.pages(action.node_id, self.scope))
        else:
            super().before_action(action)


class StateWatcher(PoolWatcher):
    """Follows checkpoints of recurrent state. A node has at most one, in one slot, for its last page.

    A split leaves the checkpoint with the node's tail, so it stays with that page. The two cache strategies
    differ only in where they put checkpoints, and both hand them to the tree through `insert`.
    """

    kind = "state"
    contents = "state checkpoints"

    def __init__(self, core: Any, component: Any, hashes: NodeHashes, torch: Any) -> None:
        super().__init__(core, component, hashes, 1, torch)

    @property
    def host_pool(self) -> Any:
        return self.component._mamba_pool_host

    def _pages_of(self, node: Any, scope: Scope) -> list[int]:
        return self._hashes.last_page(node, scope)

    def _slots_of(self, node: Any) -> Any:
        return self._core.get_component_device_value(node, self._type)

    def after_insert(self, result: Any, params: Any) -> None:
        self.changed = True
        if params.mamba_value is not None and not result.mamba_exist:
            node = result.last_device_node
            if result.prefix_len + self._core.page_size <= len(params.key):
                self._hashes.note_new_leaf(node, self.scope)
            self._gained(self._slots_of(node), self._pages_of(node, self.scope))
